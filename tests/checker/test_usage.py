import pytest
import safetensors.torch
import torch
from torch import nn

import rewriter
from rewriter.checker.call_files import load_calls, save_calls
from rewriter.checker.calls import Call
from rewriter.errors import UsageError

LAYER = nn.Linear(2, 2)
X = torch.ones(2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.Bilinear(2, 2, 2),) * 2, {}, r"cannot work out inputs for Bilinear.forward\(input1, input2\)"),
        ((LAYER, LAYER, []), {}, "calls is empty"),
        ((LAYER, LAYER, {"input": X}), {}, r"pass \[call\]"),
        ((LAYER, LAYER, [X]), {}, r"calls\[0\] is of type Tensor"),
        ((LAYER, LAYER, [{"typo": X}]), {}, "the original rejects every call"),
        ((LAYER, LAYER, "missing.safetensors"), {}, "cannot read calls"),
        ((LAYER, "gpt2"), {}, "not Linear and str"),
        ((nn.Linear, nn.Linear), {}, "the class Linear"),
        ((torch.sin, torch.sin, [(X,)]), {}, "wrapped in a torch.nn.Module"),
        ((LAYER, LAYER), {"targets": ["tvm"]}, "unknown target 'tvm'"),
        ((LAYER, LAYER), {"backend": "fastest"}, "no backend 'fastest'"),
        ((LAYER, LAYER), {"timeout": 0}, "positive"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        rewriter.check(*arguments, **options)


def test_calls_survive_a_file(tmp_path):
    calls = [Call((X, [X, 3]), {"flag": True, "more": {"mask": X.bool()}}), Call((), {"name": "a", "none": None})]
    save_calls(calls, tmp_path / "calls")
    assert repr(load_calls(tmp_path / "calls")) == repr(calls)


def test_a_plain_safetensors_file_is_one_call(tmp_path):
    safetensors.torch.save_file({"input": X}, tmp_path / "call")
    report = rewriter.check(LAYER, LAYER, tmp_path / "call", targets=(), explore=False)
    assert report.ok and report.comparisons[0].calls == 1


def test_a_file_of_another_version_is_refused(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "calls", {"format_version": "2", "calls": "[]"})
    with pytest.raises(UsageError, match="format version 2"):
        load_calls(tmp_path / "calls")
