"""Patches for one repository's own files: they apply, import nothing of ours, keep the numbers, and trace."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.commands import HEADER, model, run
from support.modules import import_file, import_text

from rewriter.delivery.patch.probe import probe
from rewriter.delivery.patch.verification import Results
from rewriter.sources.module import SourceModule

RELEASED = Path(__file__).parents[2] / "released/v0_1_0"
BRANCH = model("if x.sum() > 0:\n    x = x + 1\nreturn x")
INPUTS = [torch.arange(6.0).view(2, 3) - shift for shift in (0, 9, -4, 1)]
PROGRAMS = {
    "where": BRANCH,
    "cond": model("if x.sum() > 0:\n    x = self.dense(x)\nreturn x", init="self.dense = nn.Linear(3, 3)"),
    "logic": model("if x.sum() > 0 and not x.max() > 6:\n    x = x * 2\nreturn x"),
    "check": model('if (x > 99).any().item():\n    raise ValueError("too large")\nreturn x + 1'),
    "state": model(
        "if x.max() > self.peak:\n    self.peak = x.max()\nreturn x / self.peak", init="self.peak = torch.ones(())"
    ),
    "numbers": model("gain = 0.1\nif x.sum() > 0:\n    gain = 0.7\nreturn x * (1 / gain)"),
    "ragged": model("return x - x[x > 0].sum()"),
}


def built(module):
    torch.manual_seed(0)
    return module.Model()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_patched_model_is_equal_traces_and_is_formatted(tmp_path, patched, monkeypatch, capsysbinary, name):
    needs_module = name in ("state", "numbers", "ragged")
    folder = tmp_path / f"patched_{name}"
    files = {folder / "m.py": PROGRAMS[name], "ruff.toml": "line-length = 100"}
    result = patched(files | ({folder / "__init__.py": ""} if needs_module else {}), folder / "m.py")
    assert result.status == 0 and "import rewriter" not in result.out and "from rewriter" not in result.out
    assert (folder / "trace_helpers.py").exists() == needs_module
    assert subprocess.run([sys.executable, "-m", "ruff", "format", "--no-cache", "--diff", "."]).returncode == 0
    assert run(capsysbinary, "diff", ".")[:2] == run(capsysbinary, "scan", ".")[:2] == (0, "")

    monkeypatch.syspath_prepend(tmp_path)
    module, original = import_file(folder / "m.py", f"module_{name}"), built(import_text(PROGRAMS[name], tmp_path))
    expected = [original(x) for x in INPUTS]
    torch.compiler.reset()
    compiled = torch.compile(built(module), fullgraph=True, backend="eager")
    for new in (built(module), compiled, torch.export.export(built(module), (INPUTS[0],)).module()):
        torch.testing.assert_close([new(x) for x in INPUTS], expected, rtol=0, atol=1e-6)


def test_jax_code_is_patched_by_its_own_rules(tmp_path, patched, capsysbinary):
    source = "import jax\n\n\n@jax.jit\ndef f(x):\n    if x.sum() > 0:\n        x = x + 1\n    return x\n"
    assert patched({"m.py": source}, ".").status == 0
    assert "if x.sum" not in (text := (tmp_path / "m.py").read_text()) and "rewriter" not in text
    assert run(capsysbinary, "scan", ".")[:2] == (0, "")


def test_a_guard_for_logging_is_plain_torch(patched):
    result = patched({"m.py": model("print('here')\nreturn x")}, "m.py")
    assert [line for line in result.out.splitlines()[3:] if line.startswith("+")] == [
        "+        if not torch.compiler.is_compiling():",
        "+            print('here')",
    ]


def test_edits_that_only_tidy_need_all(patched):
    files = {"m.py": model("return x * self.rates.to(x.device)", init="self.rates = torch.arange(3.0)")}
    assert patched(files, "m.py")[:2] == (0, "")
    assert "pin_buffers" in patched(files, "m.py", "--all").out


def test_a_refusal_is_named_and_sets_the_status(patched):
    result = patched(
        {"m.py": model("try:\n    assert x.sum() > 0\nexcept AssertionError:\n    x = -x\nreturn x")}, "."
    )
    assert result[:2] == (1, "") and "m.py:8: refused [value-check]" in result.err


@pytest.mark.parametrize(
    "data",
    [
        BRANCH.replace("\n", "\r\n").encode(),
        BRANCH.encode("utf-8-sig"),
        BRANCH.replace("    ", "\t").rstrip().encode(),
        f"# coding: latin-1\n# café\n{BRANCH}".encode("latin-1"),
    ],
)
def test_bytes_outside_the_edit_stay(tmp_path, patched, data):
    name = 'a folder/modèle "1".py'
    assert patched({name: data, "broken.py": "def f(:"}, ".").status == 2
    new = (tmp_path / name).read_bytes()
    kept = [line for line in data.splitlines(keepends=True) if b"x.sum" not in line and b"x + 1" not in line]
    assert new != data and all(line.removeprefix(b"\xef\xbb\xbf") in new for line in kept)
    assert new.startswith(b"\xef\xbb\xbf") == data.startswith(b"\xef\xbb\xbf")
    assert new.count(b"\r\n") in (0, new.count(b"\n")) and new.endswith(b"\n") == data.endswith(b"\n")
    compile(new, name, "exec")


def test_files_of_a_package_share_one_module_and_a_later_patch_extends_it(tmp_path, patched):
    header = f"{HEADER}\nfrom . import settings\n"
    files = {f"lib/{name}.py": model("if x.sum() > 0:\n    x = x + 1\nreturn x", header=header) for name in "ab"}
    patched({"lib/__init__.py": "", "lib/settings.py": "", **files}, "lib")
    assert "from . import trace_helpers as rt\n" in (tmp_path / "lib/a.py").read_text()
    patched({"lib/c.py": model("assert x.sum() > 0\nreturn x", header=header)}, "lib")
    helpers = (tmp_path / "lib/trace_helpers.py").read_text()
    assert "def is_tracing(" in helpers and "def assert_true(" in helpers


def test_a_file_in_the_way_of_the_helpers_is_not_overwritten(tmp_path, patched):
    result = patched({"m.py": BRANCH, "trace_helpers.py": "mine = 1\n"}, "m.py")
    assert result[:2] == (2, "") and (tmp_path / "trace_helpers.py").read_text() == "mine = 1\n"


def test_helpers_are_patched_only_where_a_model_reaches_them(patched):
    functions = "".join(
        f"\n\ndef {name}(x: torch.Tensor):\n    print('{name}')\n    return x\n" for name in ("used", "idle")
    )
    user = model("return used(x)", header=f"{HEADER}from helpers import used\n")
    result = patched({"helpers.py": f"import torch\n{functions}", "m.py": user}, "helpers.py")
    assert "+        print('used')" in result.out and "+        print('idle')" not in result.out


def test_the_check_the_test_and_the_description(tmp_path, patched):
    files = {"m.py": f"{BRANCH}\n\ndef calls():\n    return [(torch.ones(2),), (-torch.ones(2),)]\n"}
    result = patched(files, "m.py", "--target", "export", "--with-test", "--pr-body", "pr.md")
    body = (tmp_path / "pr.md").read_text()
    assert result.status == 0 and "`m.py:7`" in body and "from m import Model" in body
    assert "| export | fails: " in body and body.count("| ok: differs by 0 |\n") == 2
    scope = {}
    sys.path.insert(0, str(tmp_path))
    try:
        exec((tmp_path / "tests/test_tracing_model.py").read_text(), scope)
        scope["test_exports"]()
    finally:
        sys.path.remove(str(tmp_path))
        sys.modules.pop("m", None)


def test_a_description_without_the_check_runs_nothing(tmp_path, patched):
    assert patched({"m.py": f"{BRANCH}\nraise SystemExit(9)\n"}, "m.py", "--pr-body", "pr.md").status == 0
    assert "Not measured" in (tmp_path / "pr.md").read_text()


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("ok", "fails: error", "do not submit"),
        ("fails: error", "WRONG: differs by 1", "do not submit"),
        ("fails: error", "fails: error", "still fails under export"),
    ],
)
def test_the_check_fails_unless_the_patched_model_passes(before, after, said):
    results = Results("Model", {"export": before}, {"export": after})
    assert not results.ok and said in str(results)
    assert Results("Model", {"export": "fails: error"}, {"export": "ok"}).ok


def test_the_check_finds_a_blocker_that_the_text_does_not_show(patched):
    source = model("return eval('x + 1 if x.sum() > 0 else x')") + "\n\ndef calls():\n    return [(torch.ones(2),)]\n"
    assert patched({"m.py": source}, "m.py", "--target", "export")[:2] == (0, "")
    result = patched({}, "m.py", "--target", "export", "--check")
    assert result[:2] == (1, "") and "still fails under export" in result.err


def test_the_check_runs_onnx_and_fx(tmp_path):
    calls = "lambda: [((torch.ones(2) * n,), {'scale': 3}) for n in (1, -2)]"
    code = model("return {'y': x.relu() * scale}", signature="x, scale") + f"build, calls = Model, {calls}"
    verdicts = probe(code, ["onnx", "fx"], tmp_path / "expected.pt")
    assert verdicts == dict.fromkeys(["eager", "onnx", "fx"], "ok: differs by 0")


def test_the_size_of_the_helpers_is_told_and_plain_needs_none(tmp_path, patched):
    files = {"lib/__init__.py": "", "lib/m.py": PROGRAMS["ragged"]}
    plain = patched(files, "lib", "--plain")
    assert plain.status == 0 and "helpers" not in plain.out + plain.err
    result = patched(files, "lib")
    lines = len((tmp_path / "lib/trace_helpers.py").read_text().splitlines())
    assert result.status == 0 and f"lib/trace_helpers.py has {lines:,} lines" in result.err and "--plain" in result.err


def test_a_patch_of_a_file_that_an_earlier_release_patched_adds_only_what_is_new(tmp_path, patched):
    earlier = {f"patched/{file.name}": file.read_text() for file in (RELEASED / "patched").glob("*.py")}
    added = model("assert x.sum() > 0\nreturn x", "Checked", header="")
    result = patched(earlier | {"patched/gate.py": earlier["patched/gate.py"] + added}, "patched")
    before, after = (
        SourceModule(text, "trace_helpers.py")
        for text in (earlier["patched/trace_helpers.py"], (tmp_path / "patched/trace_helpers.py").read_text())
    )
    assert result.status == 0 and set(after.definitions) > set(before.definitions)
    assert len(after.lines) < len(before.lines) + 60


def test_code_that_torchscript_compiles_is_refused(patched):
    helpers = "\n\ndef head(x: torch.Tensor):\n    return x[x > 0]\n\n\n@jit.script\ndef f(x):\n    return head(x)\n"
    result = patched({"m.py": model("return f(x).sum()", header=f"{HEADER}from torch import jit\n{helpers}")}, "m.py")
    assert result[:2] == (1, "") and "TorchScript compiles this function" in result.err
