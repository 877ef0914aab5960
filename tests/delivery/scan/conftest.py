import json

import pytest
from support.commands import run


@pytest.fixture
def scan(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run(capsysbinary, "scan", *arguments)


@pytest.fixture
def found(scan):
    """The diagnostics of a scan, as JSON gives them."""
    return lambda *arguments: json.loads(scan("--format", "json", *arguments).out)["diagnostics"]
