"""Code cannot tell the emulator's values from the numbers, lists and tensors that they stand for."""

import copy
import io
import math

import pytest
import torch
from support import value_runs
from support.replay import assert_close, assert_same
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import rewriter
from rewriter.engine.rule import Example
from rewriter.runtime import Untraceable
from rewriter.runtime.emulation.onnx_doubles import ONNX_DOUBLES

CALLS = [(torch.arange(12.0).view(3, 4).cos() + shift,) for shift in (-0.3, 0.6, 0.1)]
ROUNDING = """
class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


rounded = Rounding.apply
"""


@pytest.fixture
def pair(define):
    def build(forward, init=""):
        torch.manual_seed(0)
        torch._dynamo.reset()
        original = define(Example(forward, init, ROUNDING).source()).Model()
        return original, rewriter.rewrite(copy.deepcopy(original), strict=True)

    return build


def assert_same_training(original, run):
    for (x,) in CALLS:
        x = x.clone().requires_grad_()
        results = [model(x) for model in (run, original)]
        assert_close(*results)
        assert_close(*[torch.autograd.grad(result.sin().sum(), x) for result in results])


@pytest.mark.parametrize(
    "forward",
    [
        "return x + (type(x[x > 0]) is torch.Tensor) + 2 * (x[x > 0].__class__ is torch.Tensor)",
        "return x + (type(x.argmax().item()) is int) + 2 * (type(x.sum().item()) is float)",
        "return x + (type(x[x > 0].tolist()) is list)",
        "flag = (x.sum() > 0).item()\nreturn x + (flag is True) + 2 * (flag is not False)",
        "flag = bool(x.sum() > 0) and 1\nreturn x + (flag is True) + 2 * (flag is False)",
        "s = 2 if x.sum() > 0 else 0.5\nreturn x * (s + 1) + x.long() / s + isinstance(s, (int, float))",
        "return x * x[x > 0].data.cos().sum() + torch.fft.fft(x)[x > 0].real.cos().sum()",
        "return torch.cat([torch.empty(0), x[x[:, 0] > 0].long()]).sum(0) * x",
        "return torch.cat([x[x > 9], x[x[:, 0] > 0]]).sum(0)",
        "z = torch.fft.fft(x).sum()\nreturn abs(z if x.sum() > 0 else 0.5) * x",
        "rows = x[x > 0] * 2\nrows.register_hook(lambda gradient: gradient * 2)\nreturn rows.sum()",
    ],
)
def test_static_shapes_give_the_same_results(pair, forward):
    original, model = pair(forward)

    def run(x):
        with value_runs.pretend_to_trace():
            return model(x)

    assert_same_training(original, run)


@pytest.mark.parametrize(
    "forward",
    [
        "s = 2 if x.sum() > 0 else 0.5\nreturn (x > 0).long() * (s + 1)",
        "s = True if x.sum() > 0 else 2\nreturn (x > 0) * s",
        "return torch.tensor([max(0, x.sum().item()), 2])",
        "return torch.full((2,), [1, 0.5][int(x.sum() > 0)])",
        "return x.long() * 2 ** int(x.sum())",
        "return x * isinstance(2 if x.sum() > 0 else 0.5, int)",
        "y = x.sum() if x.sum() > 0 else 0\nreturn x * torch.is_tensor(y)",
    ],
)
def test_a_dtype_that_values_decide_is_read_or_refused(pair, forward):
    original, model = pair(forward)
    with pytest.raises(Untraceable, match="its type has an effect"):
        torch.export.export(model, CALLS[0])
    if "True" in forward or "0.5\n" in forward:
        compiled = torch.compile(model, backend="eager")
        assert_close([compiled(*call) for call in CALLS], [original(*call) for call in CALLS])


@pytest.mark.parametrize(
    ("forward", "init", "fullgraph"),
    [
        ("return Rounding.apply(x[x > 0]).sum() + rounded(x[x < 0]).sum()", "", True),
        (
            "return self.dense(x[x[:, 0] > 0]).sum()",
            "self.dense = nn.Linear(4, 4)\n"
            "self.dense.register_forward_hook(lambda layer, given, out: out * isinstance(out, torch.Tensor))",
            True,
        ),
        ("if x.sum() > 0:\n    x = self.norm(x)\nreturn x", "self.norm = nn.BatchNorm1d(4)", True),
        ("return x * abs(torch.fft.fft(x)[0, 1].item())", "", False),
        (
            "n, z = 1, torch.fft.fft(x)\nif x.sum() > 0:\n    n, x = 2, self.dense(x)\n    z = torch.fft.fft(x)\n"
            "return x + z.abs() * n",
            "self.dense = nn.Linear(4, 4)",
            True,
        ),
    ],
    ids=["custom function", "hook", "running statistics", "complex number", "complex result"],
)
def test_compiled_training(pair, forward, init, fullgraph):
    original, model = pair(forward, init)
    assert_same_training(original, torch.compile(model, fullgraph=fullgraph, backend="eager"))
    assert_close(model.state_dict(), original.state_dict())
    assert not any(buffer.requires_grad for buffer in model.buffers())


def test_a_compiled_call_leaves_no_proxy_for_eager_mode(pair):
    forward = "if x.sum() > 0:\n    self.n += 1\nself.log.append(x.argmax().item())\nreturn x * self.n"
    original, model = pair(forward, "self.n, self.log = 0, []")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for run in (compiled, model, compiled):
        assert_close(run(*CALLS[1]), original(*CALLS[1]))
        assert run is compiled or type(model.n) is int
    rewriter.restore(model)
    assert repr((model.n, model.log)) == repr((original.n, original.log))


def test_a_float_is_kept_exactly_without_a_float64_buffer(pair):
    original, model = pair("self.scale = self.scale * 0.9\nreturn x.double() * self.scale", "self.scale = 1.0")
    assert torch.float64 not in [buffer.dtype for buffer in model.buffers()]
    program = torch.export.export(model, CALLS[0]).run_decompositions().module()
    assert_close([program(*call) for call in CALLS], [original(*call) for call in CALLS], exact=True)


def test_a_buffer_that_the_first_call_registers(pair):
    forward = """
if self.fresh:
    self.fresh = False
    self.register_buffer("first", x * 2, persistent=False)
return x + self.first"""
    assert_same(*pair(forward, "self.fresh = True"), CALLS, ["export"])


def test_an_output_tensor_whose_size_values_decide(pair):
    forward = """
counts = x.new_ones([int(x.argmax()) + 1])
starts = counts.new_zeros(counts.size(0) + 1)
torch.cumsum(counts, 0, out=starts.narrow(0, 1, counts.size(0)))
return x * starts.sum()"""
    assert_same(*pair(forward), CALLS, ["compile"])


def test_a_change_with_no_padded_form_reaches_the_base_of_a_slice(pair):
    forward = "y = x * 2\ny[:, : x[0].argmin()].cumsum_(0)\nreturn y"
    assert_same(*pair(forward), CALLS, ["export"])


def test_a_number_from_an_accelerator_meets_tensors_on_the_cpu(pair):
    forward = """
n, top = x.argmax().item(), x.max().item()
made = torch.arange(n, n + 4) + torch.linspace(0, top, 4) + self.table * n + self.table[n % 4] + self.table[:n].sum()
return x + made.to(x.device)"""
    _, model = pair(forward, "self.table = torch.arange(4.0)")
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        x = torch.empty(3, 4, device="cuda")
    (result,) = torch.export.export(model, (x,)).graph.output_node().args[0]
    assert result.meta["val"].device == x.device


def test_onnx_takes_sorts_doubles_and_literals_in_a_branch(pair):
    forward = """
y = x + x[x > 0].argsort(stable=True).cumsum(0).sum() + (x * 3).long().unique().sum() + math.atan(x.mean().item())
if x.sum() > 0:
    y = self.dense(y)[:, [1, 0, 2, 3]]
    y[0] = 0
return y"""
    original, model = pair(forward, "self.dense = nn.Linear(4, 4)")
    program = torch.onnx.export(model.eval(), CALLS[0], dynamo=True, verbose=False)
    assert_close([program(*call)[0] for call in CALLS], [original(*call).detach() for call in CALLS])


@pytest.mark.parametrize(
    ("function", "can_be_saved"),
    [
        ("i.new_ones((), dtype=torch.bool) & (j <= i + 1).to(i.device) & (x > 0)[i, j]", True),
        ("j - 1", True),
        ("x.sum(1) * i + j", False),
        ("(i + j).sum()", False),
    ],
)
def test_vmap_over_indices_is_exported_as_broadcasting(pair, function, can_be_saved):
    forward = f"""
mapped = torch.vmap(torch.vmap(lambda i, j: {function}, (None, 0)), in_dims=(0, None))
return mapped(torch.arange(3, device=x.device), torch.arange(4, device=x.device))"""
    original, model = pair(forward)
    program = torch.export.export(model, CALLS[0])
    assert_close([program.module()(*call) for call in CALLS], [original(*call) for call in CALLS])
    if can_be_saved:
        torch.export.save(program, io.BytesIO())


@pytest.mark.parametrize("name", ONNX_DOUBLES)
def test_the_workarounds_for_onnx_keep_double_precision(name):
    x = torch.tensor([0, 1e-30, 1e-9, -0.3, 0.999, 1, -1, 1.5, -2, 20, -1e60, math.inf, math.nan], dtype=torch.float64)
    given = (x[:, None], x) if name == "atan2" else (x,)
    wanted = getattr(torch, name)(*given)
    torch.testing.assert_close(ONNX_DOUBLES[name](*given), wanted, rtol=1e-13, atol=0, equal_nan=True)
