"""What a scan reports, and what it must not."""

import importlib.util
from pathlib import Path

import pytest
from support.commands import HEADER, model, write

BRANCH = "if x.sum() > 0:\n    x = x + 1\nreturn x"
HELPERS = """import torch


def padding_bias(mask: torch.Tensor):
    if mask.all():
        mask = mask + 0
    return mask


def describe(scores: torch.Tensor):
    return scores.max().item()
"""
USER = model("return x + padding_bias(x)", header=f"{HEADER}\nfrom .helpers import describe, padding_bias\n")


@pytest.mark.parametrize(
    ("body", "rule", "fix", "marked"),
    [
        (BRANCH, "tensor-branch", "fixable", "if x.sum() > 0"),
        ("return x * x.max().item()", "host-value", "fixable", "x.max().item()"),
        ("return x[x.abs() > 1].sum()", "data-shape", "fixable", "x[x.abs() > 1]"),
        (
            "try:\n    assert x.sum() > 0\nexcept AssertionError:\n    x = -x\nreturn x",
            "value-check",
            "manual",
            "assert x.sum() > 0",
        ),
    ],
)
def test_a_blocker_is_placed_and_classed(tmp_path, found, body, rule, fix, marked):
    write(tmp_path, {"m.py": model(body)})
    (row,) = found("m.py")
    assert (row["rule"], row["fix"]) == (rule, fix)
    assert row["function"] == "Model.forward" and "compile" in row["blocks"]
    assert row["excerpt"][row["column"] - 1 : row["end_column"] - 1] == marked


@pytest.mark.parametrize(
    "source",
    [
        model("if x.dim() == 2 and self.training:\n    x = x + 1\nreturn x"),
        model("if x.shape[1] > 4:\n    x = x * 2\nreturn x"),
        model("return x * self.config.scale", init="self.config = object()"),
        model("if flag:\n    x = x[:n]\nreturn x * int(n)", signature="x, flag, n"),
        model("if not torch.compiler.is_compiling():\n    print(x.shape)\nreturn x"),
        model("return x.repeat_interleave(2, dim=0) + torch.repeat_interleave(x, repeats=2, dim=0)"),
        model("if torch.npu.is_available():\n    x = x + 1\nreturn x"),
        model("if x.sum() > 0:  # rewriter: skip\n    x = x + 1\nreturn x"),
        model("return x") + "\n    def post_process(self, y: torch.Tensor):\n        return y.max().item()\n",
        f"{HEADER}\n\nclass Pipeline:\n    def forward(self, y: torch.Tensor):\n        return y.tolist()\n",
    ],
)
def test_code_that_traces_or_is_not_reached_is_clean(tmp_path, scan, source):
    write(tmp_path, {"m.py": source})
    assert scan("m.py")[:2] == (0, "")


def test_what_only_follows_from_a_blocker_is_not_another(tmp_path, found):
    body = "skip = False\nif x.sum() > 0:\n    skip = True\nif not skip:\n    x = x + 1\nreturn x"
    write(tmp_path, {"m.py": model(body)})
    assert [row["excerpt"].strip() for row in found("m.py")] == ["if x.sum() > 0:"]


def test_a_target_keeps_what_blocks_it(tmp_path, found):
    write(tmp_path, {"m.py": model("print('here')\nreturn x")})
    assert [row["blocks"] for row in found("m.py")] == [["compile"]]
    assert found("m.py", "--target", "export") == []


def test_a_helper_is_reported_once_and_only_where_a_model_reaches_it(tmp_path, found, scan):
    write(tmp_path, {"lib/__init__.py": "", "lib/helpers.py": HELPERS, "lib/a.py": USER, "lib/b.py": USER})
    for path in ("lib", "lib/helpers.py"):
        assert [(row["path"], row["function"]) for row in found(path)] == [("lib/helpers.py", "padding_bias")]
    assert found("lib/a.py") == [] and len(found("lib/a.py", "--follow-imports")) == 1
    assert "1 blocker in lib/helpers.py" in scan("lib/a.py").err
    assert len(found("lib/helpers.py", "--everything")) == 2


def test_a_file_that_no_model_uses_says_so(tmp_path, scan):
    write(tmp_path, {"helpers.py": HELPERS})
    result = scan("helpers.py")
    assert result.status == 0 and "--everything" in result.err


def test_a_modular_file_is_not_reported_beside_what_it_generates(tmp_path, found):
    generated = "# This file was automatically generated from src/m/modular_m.py.\n" + model(BRANCH)
    write(tmp_path, {"m/modular_m.py": model(BRANCH), "m/modeling_m.py": generated, "m/.hidden/x.py": model(BRANCH)})
    assert [row["path"] for row in found("m")] == ["m/modeling_m.py"]


def test_jax_code_gets_its_own_rules(tmp_path, found):
    source = "import jax\n\n\n@jax.jit\ndef f(x):\n    if x.sum() > 0:\n        x = x + 1\n    return x\n"
    write(tmp_path, {"m.py": source})
    assert [(row["line"], row["blocks"]) for row in found("m.py")] == [(6, ["jax"])]


@pytest.mark.releases
def test_the_installed_transformers(found):
    models = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    rows = found(models / "longformer" / "modeling_longformer.py")
    assert any(row["excerpt"].strip() == "if is_global_attn:" for row in rows)
    assert not any(row["rule"] == "internal" or "load_tf" in row["function"] for row in rows)


def test_a_cast_that_torchax_does_in_place_counts_only_if_something_sees_it(tmp_path, found):
    write(
        tmp_path,
        {"a.py": model("return (x + 1).type_as(x)"), "b.py": model("y = x + 1\nz = y.type_as(x)\nreturn y, z")},
    )
    assert [(row["path"], row["blocks"]) for row in found(".")] == [("b.py", ["jax"])]


def test_plain_calls_fixable_only_what_has_a_plain_form(tmp_path, found):
    write(tmp_path, {"a.py": model(BRANCH), "b.py": model("return [torch.arange(k) for k in x[x > 0].tolist()]")})
    assert {(entry["path"], entry["fix"]) for entry in found("--plain", ".")} == {
        ("a.py", "fixable"),
        ("b.py", "manual"),
    }
