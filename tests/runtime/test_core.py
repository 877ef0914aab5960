"""`tensor_cond`, `assert_true` and `assert_false` under each tracer."""

import copy
import shutil

import pytest
import torch

import rewriter
from rewriter import runtime as rt


class Branches(torch.nn.Module):
    """An operand as a result, aliased and transposed operands, a constant, and results of three dtypes."""

    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(3, 3)

    def forward(self, x):
        rt.assert_true(x.max() < 50, "too large")
        rt.assert_false((x < -50).sum(), "too small")
        x = rt.tensor_cond(x.sum() > 0, self.dense, lambda x: x, (x,))
        transposed = x.transpose(0, 1) + 1
        y, places, flags = rt.tensor_cond(
            (x[:1, :1, 0] > 0).float(),
            lambda a, b, n: (a.softmax(-1) * n, b.argmax(-1), b > 0),
            lambda a, b, n: (a, b.argmin(-1), b < 0),
            (transposed, transposed[..., 1:], 2),
        )
        return y, places, flags


class Selected(torch.nn.Module):
    def forward(self, x):
        return rt.tensor_cond(x.sum() > 0, torch.sin, lambda rows: rows, (x[x[..., 0] > 0],)).sum(0)


def inputs(shape=(2, 4, 3)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    corner = torch.zeros(shape).index_fill(0, torch.tensor(0), 1)
    return [x + shift + tilt * corner for shift, tilt in ((9, 0), (-9, 0), (-20, 25), (20, -25))]


def compiled(backend, **options):
    def trace(model, x):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend=backend, **options)

    return trace


def exported(model, x, strict=False):
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict).module()


TRACERS = {
    "dynamic": compiled("eager", dynamic=True),
    "inductor": compiled("inductor"),
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit": torch.jit.trace,
    "onnx": lambda model, x: torch.onnx.export(model.eval(), (x,), dynamo=True, verbose=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_branches_and_checks_equal_eager_mode(tracer):
    if tracer == "inductor" and shutil.which("g++") is None:
        pytest.skip("inductor needs a C++ compiler")
    model, calls = Branches(), inputs() + (inputs((5, 6, 3)) if tracer not in ("inductor", "onnx") else [])
    with torch.no_grad():
        traced = TRACERS[tracer](model, calls[0])
        torch.testing.assert_close([tuple(traced(x)) for x in calls], [model(x) for x in calls])
        for value, message in () if tracer in ("jit", "onnx", "inductor") else ((99, "large"), (-99, "small")):
            with pytest.raises(RuntimeError, match=message):
                traced(torch.full((2, 4, 3), float(value)))


@pytest.mark.parametrize("tracer", ["dynamic", "export"])
def test_an_operand_may_have_a_data_dependent_size(tracer):
    calls = [x / 9 for x in inputs()]
    traced = TRACERS[tracer](Selected(), calls[0])
    torch.testing.assert_close([traced(x) for x in calls], [Selected()(x) for x in calls])


def test_compiled_gradients_equal_eager_ones():
    def gradients(run, x):
        leaves = [x.clone().requires_grad_(), *model.parameters()]
        return torch.autograd.grad(run(leaves[0])[0].sin().sum(), leaves, materialize_grads=True)

    model = Branches()
    traced = compiled("aot_eager")(model, None)
    torch.testing.assert_close([gradients(traced, x) for x in inputs()], [gradients(model, x) for x in inputs()])


def test_dynamo_keeps_an_attribute_written_after_a_branch():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(())

        def forward(self, x):
            x = rt.tensor_cond(self.total + x.sum() > 0, torch.sin, torch.cos, (x,))
            self.total = self.total + x.sum()
            return self.total

    model = Counts()
    traced = compiled("eager")(copy.deepcopy(model), None)
    torch.testing.assert_close([traced(x) for x in inputs()], [model(x) for x in inputs()])


@pytest.mark.parametrize("test", [True, False, torch.tensor([2.0]), torch.tensor(0), torch.tensor(float("nan"))])
def test_eager_mode_is_plain_python(test):
    operand = torch.ones(2)
    assert rt.assert_true(test, "") is rt.assert_false(test, "") is bool(test)
    assert rt.tensor_cond(test, lambda x: x, lambda x: None, (operand,)) is (operand if test else None)


def test_under_fx_a_check_may_be_a_python_bool():
    def checked(x):
        rt.assert_true(x.shape[0] == 2, "not two")
        rt.traced_check(torch._check)(x.shape[1] == 3)
        return x

    traced = torch.fx.symbolic_trace(checked)
    traced(torch.ones(2, 3))
    for shape in ((3, 3), (2, 2)):
        with pytest.raises(RuntimeError):
            traced(torch.ones(shape))


def test_under_jax(jax_process):
    jax_process.call("under_jax.call_in_file", __file__, "check_under_jax")


def check_under_jax():
    import jax
    import numpy as np

    model = Branches()
    wanted = [[tensor.detach().numpy() for tensor in model(x)] for x in inputs()]
    weights, function = rewriter.import_torchax().extract_jax(model)
    for jitted in (jax.jit(function), jax.jit(lambda *args: function(*args))):
        for x, outputs in zip(inputs(), wanted, strict=True):
            for got, want in zip(jitted(weights, (x.numpy(),)), outputs, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
