import os

import pytest
from support.models import dynamic_llama, offset_calls
from support.replay import assert_same

import rewriter
from rewriter import cache
from rewriter.delivery.live import reuse
from rewriter.delivery.plans import planning


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def planned(folder, monkeypatch):
    """Counts the plans that are made, with nothing kept in memory."""
    made, make_plan = [], planning.make_plan
    monkeypatch.setattr(planning, "make_plan", lambda *args: made.append(args) or make_plan(*args))
    monkeypatch.setattr(reuse, "_recent", type("Forgetful", (dict,), {"get": lambda self, key: None})())
    return made


def test_a_plan_is_read_back_from_disk_for_the_same_settings_only(planned):
    rewriter.rewrite(dynamic_llama())
    model = dynamic_llama()
    model.generation_config._original_object_hash = 1  # As in another process.
    rewriter.rewrite(model)
    assert len(planned) == 1
    assert_same(dynamic_llama(), model, offset_calls(), ["export"])
    rewriter.rewrite(dynamic_llama(attn_implementation="eager"))
    rewriter.rewrite(dynamic_llama(), cache=False)
    assert len(planned) == 3


def test_a_damaged_entry_is_a_miss(folder):
    cache.save("plans", "key", "text")
    assert cache.load("plans", "key") == "text"
    (entry,) = (folder / "plans").iterdir()
    assert not entry.stat().st_mode & 0o077 and not folder.stat().st_mode & 0o077
    for damaged in (entry.read_bytes()[:-1], b"\xff\xfe", b""):
        entry.write_bytes(damaged)
        assert cache.load("plans", "key") is None


def test_an_entry_that_others_could_write_is_not_trusted(folder):
    cache.save("plans", "key", "text")
    os.chmod(folder / "plans", 0o777)
    assert cache.load("plans", "key") is None


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    cache.save("plans", "key", "text")
    assert cache.load("plans", "key") is None
