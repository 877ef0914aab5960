"""The benchmarks fail when a row gets worse."""

import os
import time

import pytest
from harness import command, judge, processes, rows


@pytest.mark.parametrize(
    ("pinned", "now", "is_worse"),
    [
        ("ok", "fail RuntimeError", True),
        ("ok", "unbuilt", True),
        ("ok", "n/a", True),
        ("fail", "WRONG differs", True),
        (None, "WRONG differs", True),
        (None, "fail RuntimeError", False),
        ("WRONG", "fail RuntimeError", False),
        ("fail", "ok", False),
    ],
)
def test_which_cells_are_worse(pinned, now, is_worse):
    pins = {"llama": {"export": pinned}} if pinned else {}
    assert bool(list(rows.worsened({"llama": {"export": now}}, pins))) == is_worse


def test_a_run_is_pinned_compared_and_resumed(tmp_path):
    def run(verdict, *options):
        args = command.parser_for("", "").parse_args([f"--pinned={tmp_path}", f"--results={tmp_path}/run", *options])
        return command.run("table", ["a", "b"], lambda name: {"export": verdict}, ["export"], args)

    assert run("ok", "--pin") == 0 and rows.read(tmp_path / "table.tsv")["b"]["export"] == "ok"
    assert run("fail RuntimeError", "--resume") == 0
    assert run("fail RuntimeError") == 1


def test_a_crash_a_hang_or_an_error_costs_one_row(monkeypatch):
    monkeypatch.setattr(processes, "WALL_TIME_FACTOR", 1)
    ways = {"crash": lambda: os._exit(9), "hang": lambda: time.sleep(60), "error": lambda: 1 / 0}
    found = dict(processes.measured(list(ways), lambda name: ways[name](), ["export"], jobs=3, seconds=3))
    assert {name: row["export"].split()[:2] for name, row in found.items()} == {
        "crash": ["fail", "crashed"],
        "hang": ["fail", "timed"],
        "error": ["unbuilt", "ZeroDivisionError:"],
    }


def test_documented_functions_with_an_underscore_are_not_private():
    names = ["torch._check", "torch._assert_async", "torch.__version__", "torch._C", "torch.fx._checked"]
    assert list(filter(judge.PRIVATE.search, names)) == ["torch._C", "torch.fx._checked"]
