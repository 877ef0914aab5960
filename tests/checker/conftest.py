import tempfile

import pytest


@pytest.fixture(autouse=True)
def saved_calls_stay_in_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
