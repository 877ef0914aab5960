"""Formats, settings, the cache, and files that are broken or unusual."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.commands import HEADER, model, write

from rewriter.delivery.scan import run
from rewriter.sources import files

BLOCKED = model("if x.sum() > 0:\n    x = x + 1\nreturn x")


def test_the_full_format_marks_the_place(tmp_path, scan):
    write(tmp_path, {"m.py": BLOCKED})
    result = scan("m.py")
    assert result.status == 1 and result.err == "Found 1 blocker in 1 file: 1 fixable.\n"
    assert result.out.startswith("tensor-branch [fixable]: ")
    assert " --> m.py:7:9 in Model.forward\n" in result.out
    assert "7 |         if x.sum() > 0:\n  |         ^^^^^^^^^^^^^^\n" in result.out
    assert "= blocks: compile, export, onnx, jax" in result.out


def test_the_other_formats(tmp_path, scan):
    write(tmp_path, {"a, b/m.py": BLOCKED})
    assert scan(".", "--format", "concise").out.startswith("a, b/m.py:7:9: tensor-branch [fixable] ")
    assert scan(".", "--statistics").out.split() == ["1", "tensor-branch", "fixable"]
    annotation = "::error title=rewriter (tensor-branch),file=a%2C b/m.py,line=7,col=9,endColumn=23::The branch"
    assert scan(".", "--format", "github").out.startswith(annotation)
    (log,) = json.loads(scan(".", "--format", "sarif").out)["runs"]
    (result,) = log["results"]
    assert log["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == "tensor-branch"
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%2C%20b/m.py"


@pytest.mark.parametrize(
    ("table", "paths"),
    [
        ("", ["lib/old/m.py", "m.py"]),
        ('exclude = ["old"]', ["m.py"]),
        ('exclude = ["lib/*/m.py"]', ["m.py"]),
        ('skip = ["Model"]', []),
        ('only = ["logging-call"]', []),
    ],
)
def test_settings(tmp_path, found, table, paths):
    write(tmp_path, {"pyproject.toml": f"[tool.rewriter]\n{table}", "m.py": BLOCKED, "lib/old/m.py": BLOCKED})
    assert [row["path"] for row in found(".")] == paths


@pytest.mark.parametrize(
    "table", ["exlude = []", "skip = 'a'", "skip = [1]", "target = 'tpu'", "line-length = 0", "="]
)
def test_bad_settings_get_one_line(tmp_path, scan, table):
    write(tmp_path, {"pyproject.toml": f"[tool.rewriter]\n{table}", "m.py": BLOCKED})
    result = scan("m.py")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


def test_bad_files_get_a_line_each_and_the_others_go_on(tmp_path, scan, monkeypatch):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 5000)
    broken = {"a.py": "def f(:\n", "b.py": b"\0\1", "c.py": b"x = '\xff'\n", "d.py": "(" * 900, "e.py": "#" * 6000}
    write(tmp_path, {**broken, "m.py": BLOCKED})
    result = scan(".", "missing.py", "--format", "concise")
    assert result.status == 2 and result.out.startswith("m.py:7:9")
    named = [line.split(":")[1].strip(" ./") for line in result.err.splitlines()[:-1]]
    assert sorted(named) == [*broken, "missing.py"]


@pytest.mark.parametrize(
    "data",
    [
        BLOCKED.replace("\n", "\r\n").encode(),
        BLOCKED.encode("utf-8-sig"),
        BLOCKED.replace("    ", "\t").rstrip().encode(),
        BLOCKED.replace("import torch", "# coding: latin-1").replace("x", "é").encode("latin-1"),
        BLOCKED.replace("from torch import nn", "import torch.nn as N").replace("nn.Module", "N.Module").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, found, data):
    write(tmp_path, {"modèle 1.py": data})
    (row,) = found(".")
    assert (row["path"], row["line"]) == ("modèle 1.py", 7)
    assert row["excerpt"][row["column"] - 1 : row["end_column"] - 1].replace("é", "x") == "if x.sum() > 0"


def test_the_cache_follows_a_file_and_the_helpers_that_it_reads(tmp_path, found, monkeypatch):
    scanned = []
    real = run.scan_file
    monkeypatch.setattr(run, "scan_file", lambda path, *rest: scanned.append(path) or real(path, *rest))
    user = model("return x + 1 if level(x) > 0 else x", header=f"{HEADER}from gauges import level\n")
    write(tmp_path, {"m.py": user})
    assert found("m.py") == found("m.py") == [] and len(scanned) == 1
    write(tmp_path, {"gauges.py": "def level(x):\n    return x.sum()\n"})
    assert found("m.py") == found("m.py") != [] and len(scanned) == 2
    write(tmp_path, {"gauges.py": "def level(x):\n    return x.ndim\n"})
    assert found("m.py") == found("m.py", "--no-cache") == [] and len(scanned) == 4


def test_processes_give_the_same_and_torch_is_never_imported(tmp_path, scan):
    write(tmp_path, {f"m{number}.py": BLOCKED + "\nraise SystemExit(9)\n" for number in range(3)})
    code = "import sys, rewriter.cli as c; c.main(sys.argv[1:]); assert not {'torch', 'transformers'} & {*sys.modules}"
    command = [sys.executable, "-c", code, "scan", ".", "--no-cache", "--jobs", "2"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == scan(".").out != ""


def test_the_pre_commit_hook_names_this_command(tmp_path, scan):
    (hook,) = yaml.safe_load((Path(__file__).parents[3] / ".pre-commit-hooks.yaml").read_text())
    write(tmp_path, {"m.py": BLOCKED, "setup.py": "print('hello')\n"})
    assert hook["entry"] == "rewriter scan"
    assert [scan(*names).status for names in (["setup.py"], ["m.py", "setup.py"])] == [0, 1]


def test_sarif_doubles_braces_and_names_unreadable_files(scan, tmp_path):
    model = "import torch\nclass M(torch.nn.Module):\n    def forward(self, x: torch.Tensor):\n"
    (tmp_path / "m.py").write_text(model + "        return x * int({0: x}[0].sum())\n")
    (tmp_path / "broken.py").write_text("def f(:\n")
    (log,) = json.loads(scan(".", "--format", "sarif").out)["runs"]
    assert "{{0: x}}" in log["results"][0]["message"]["text"]
    (invocation,) = log["invocations"]
    (notification,) = invocation["toolExecutionNotifications"]
    assert notification["locations"][0]["physicalLocation"]["artifactLocation"] == {"uri": "broken.py"}
    assert not invocation["executionSuccessful"]
