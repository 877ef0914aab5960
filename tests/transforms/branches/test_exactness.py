"""Code whose effects are easy to miss is rewritten exactly, or refused with the reason."""

import copy

import pytest
import torch
from support.replay import assert_same, assert_same_gradients

import rewriter
from rewriter.analysis.traits import Traits
from rewriter.engine.rule import Example

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
CALLS = [(X.abs(),), (-X.abs(),), (X * 3 + 1,)]
WRITE = "\nif x.sum() > 0:\n    y += 1\n    x = x + view.sum()\nreturn x"
LAYER = "self.dense = nn.Linear(4, 4)"
RECORD = "import typing\n\nclass Pair(typing.NamedTuple):\n    total: object\n    count: object"
PROPERTY = """
class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self._peak = torch.zeros(())

    @property
    def peak(self):
        return self._peak

    @peak.setter
    def peak(self, value):
        self._peak = value.detach() * 0.9

    def forward(self, x):
        if x.max() > self.peak:
            self.peak = x.max()
        return x - self.peak
"""
HELPER = """
class Memory:
    def __init__(self):
        self.last = torch.zeros(())

    def read(self):
        return self.last

    def write(self, x):
        self.last = x.detach()
"""
CLIP = "def clip(h):\n    if h.max() > 1:\n        return h / 2\n    return h"
CHECK = "def check(x):\n    if x.sum() < 0:\n        raise ValueError('negative')"

EXACT = {
    "flag by identity": Example("s = False\nif x.sum() > 0:\n    s = True\nreturn x * (3 if s is True else 5)"),
    "ravel": Example("y = x * 2\nview = y.ravel()" + WRITE),
    "einsum of one tensor": Example("y = x * 2\nview = torch.einsum('ij->ji', y)" + WRITE),
    "view of a later argument": Example("y = x * 2\nview = torch.broadcast_tensors(x, y)[1]" + WRITE),
    "layers that pass on": Example(
        "y = x * 2\nview = self.flat(y)" + WRITE, "self.flat = nn.Sequential(nn.Identity(), nn.Flatten(0))"
    ),
    "in-place layer in a container": Example(
        "h = x * 2\nif x.sum() < 0:\n    x = self.act(h) * 2\nreturn x + h",
        "self.act = nn.Sequential(nn.ReLU(inplace=True))",
    ),
    "private name": Example("if x.sum() > 0:\n    self.__calls += 1\nreturn x + self.__calls", "self.__calls = 0"),
    "property setter": Example("return self.peak(x)", "self.peak = Peak()", PROPERTY),
    "method of a transposed input": Example("if (x.T @ x).trace() > 20:\n    x = x / 2\nreturn x"),
    "field of a record": Example(
        "pair = Pair(x.sum(), (x > 0).sum())\nif pair.count > 0:\n    x = x - pair.total\nreturn x", outside=RECORD
    ),
    "is_nonzero": Example("if torch.is_nonzero((x > 0).all()):\n    x = x + 1\nreturn x"),
    "error that is not the one caught": Example(
        "try:\n    check(x.abs())\nexcept KeyError:\n    pass\nreturn x + 1", outside=CHECK
    ),
}
REFUSED = {
    "shares memory with `h`": Example("h = x * 2\ny = clip(h)\ny += 1\nreturn y + h", outside=CLIP),
    "cannot catch errors": Example("try:\n    check(x)\nexcept ValueError:\n    x = -x\nreturn x", outside=CHECK),
    "`y is x`": Example("y = x * 2 if x.sum() > 0 else x\nreturn y + (y is x)"),
    "torch.set_grad_enabled": Example("if x.sum() > 100:\n    torch.set_grad_enabled(False)\nreturn x * 2"),
    "a normalisation writes state": Example(
        "if x.sum() > 0:\n    x = self.block(x)\nreturn x", "self.block = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(4))"
    ),
    "hook `SpectralNorm`": Example(
        "if x.sum() > 0:\n    x = self.dense(x)\nreturn x", "self.dense = nn.utils.spectral_norm(nn.Linear(4, 4))"
    ),
    "how long `seen` is": Example("seen = ()\nif x.sum() > 0:\n    seen += (x,)\nreturn x * len(seen)"),
    "`self.memory.last` is kept": Example(
        "y = x + self.memory.read()\nself.memory.write(x)\nreturn y", "self.memory = Memory()", HELPER
    ),
    "the answer to `weight": Example(
        "s = 1.0\nif x.sum() > 0:\n    s = x.mean()\nreturn x * weight(s)",
        outside="def weight(value):\n    return 2 if isinstance(value, torch.Tensor) else 3",
    ),
    "the answer to `y.stride`": Example("y = x.t()\nif x.sum() > 0:\n    y = y.contiguous()\nreturn x * y.stride(0)"),
    "keeps a function": Example("if x.sum() > 0:\n    self.f = torch.cos\nreturn self.f(x)", "self.f = torch.sin"),
    "advances `rows`": Example("rows = (r for r in x)\nif x.sum() > 0:\n    x = sum(rows)\nreturn sum(rows, x)"),
    "where `any` stops": Example("y = x * 2\nz = any(y.add_(1).sum() > t for t in (0, 1))\nreturn y"),
    "`gaussian_nll_loss` reads": Example("return F.gaussian_nll_loss(x, x * 2, x * x)"),
}
DRAWS = [
    "F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)[0]",
    "torch.distributions.Normal(x, 1.0, validate_args=False).rsample()",
    "x * torch.empty_like(x).log_normal_()",
]


def built(example, define):
    torch.manual_seed(0)
    return define(example.source()).Model()


@pytest.mark.parametrize("name", EXACT)
def test_exact(name, define):
    original = built(EXACT[name], define)
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), strict=True), CALLS)


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(reason, define):
    with pytest.raises(rewriter.RefusedError, match=reason):
        rewriter.rewrite(built(REFUSED[reason], define), strict=True)


def test_a_value_that_one_arm_leaves_out_sends_no_nan_back(define):
    body = "h = self.dense(x)\nmean = (h * (x > 0)).sum() / (x > 0).sum()\nloss = h.sum()\n"
    original = built(Example(body + "if not mean.isnan():\n    loss = loss + mean\nreturn loss", LAYER), define)
    assert_same_gradients(original, rewriter.rewrite(copy.deepcopy(original), strict=True), CALLS[:2], compiled=True)


def test_a_branch_under_checkpointing_has_the_gradients_of_the_path_taken(define):
    block = (
        "from torch.utils.checkpoint import checkpoint\n\ndef block(x):\n    return x @ x.T @ x if x.sum() > 0 else x"
    )
    original = built(Example("return checkpoint(block, x, use_reentrant=False).sin()", outside=block), define)
    assert_same_gradients(original, rewriter.rewrite(copy.deepcopy(original), strict=True), CALLS[:2], compiled=True)


@pytest.mark.parametrize("draw", DRAWS)
def test_an_arm_that_draws_refuses_compiled_gradients(draw, define):
    model = rewriter.rewrite(built(Example(f"if x.sum() > 0:\n    x = {draw}\nreturn x"), define))
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.UncapturedHigherOrderOpError, match="Untraceable.*random numbers again"):
        torch.compile(model, fullgraph=True, backend="eager")(X.clone().requires_grad_())


@pytest.mark.parametrize(
    ("before", "root"), [("f = lambda: x.sqrt()", "f()"), ("pair = Pair(x, 1)", "pair.total.sqrt()")]
)
def test_a_tensor_that_no_variable_of_the_branch_names_sends_no_nan_back(define, before, root):
    example = Example(f"y = x * 2\n{before}\nif x.sum() > 0:\n    y = {root}\nreturn y", outside=RECORD)
    original = built(example, define)
    assert_same_gradients(original, rewriter.rewrite(copy.deepcopy(original)), CALLS[:2], compiled=True)


@pytest.mark.parametrize(
    "forward",
    [
        # A `:=` inside a statement that runs under a guard of its own.
        "if x.sum() > 0:\n    with torch.no_grad():\n        if (peak := x.max()) > 1:\n            x = x / peak\n"
        "    x = x + torch.rand(())\nreturn x",
        # A loop whose body never runs.
        "on = False\nwhile x.sum() > 0 and on:\n    x = x * 0.5\nreturn x",
        # A number that a loop carries, and that only dead code changes.
        "n = 1\nwhile x.sum() > 20:\n    x = x * 0.5\n    if n > 1 and x.max() > 0:\n        n += 1\nreturn x * n",
        # Sizes that are written out, in a branch inside another.
        "y = x\nif x.sum() > 0:\n    if x.max() > 2:\n        y = (x @ x.T @ x).ravel().view(3, 4)\n"
        "    y = y + x\nreturn y",
    ],
)
def test_nested_constructs_export(define, forward):
    model = define(Example(forward).source()).Model()
    calls = [(torch.full((3, 4), value),) for value in (3.0, 0.5, -1.0)]
    assert_same(model, rewriter.rewrite(copy.deepcopy(model), strict=True), calls, ["eager", "export"])


def test_an_input_with_two_indices_is_known_for_a_tensor(define):
    model = define(Example("if x[0, 1] > 0:\n    open(__file__).close()\nreturn x").source()).Model()
    with pytest.raises(rewriter.RefusedError, match="The branch depends on tensor values"):
        rewriter.rewrite(model, strict=True)


def test_variables_that_define_each_other_in_a_loop_are_followed_a_bounded_way(monkeypatch):
    steps = "".join(
        f"    if flags[{index}]:\n        a = a + b\n    else:\n        b = b + a\n" for index in range(12)
    )
    forward = f"a, b, flags = x.argmax(), x.argmin(), self.flags\nfor _ in range(2):\n{steps}return x * int(a)"
    asked, definitions = [], Traits.definitions

    def counted(self, name):
        asked.append(name)
        assert len(asked) < 20_000
        return definitions(self, name)

    monkeypatch.setattr(Traits, "definitions", counted)
    findings = rewriter.rewrite_source(Example(forward, "self.flags = [True] * 12").source(), target="export").findings
    assert asked and all(finding.status == "fixed" for finding in findings)


def test_a_check_is_refused_if_one_of_several_callers_catches_its_error():
    outside = (
        'def check(x):\n    if x.sum() < 0:\n        raise ValueError("negative")\n    return x\n\n'
        "def inner(x):\n    return check(x.abs())"
    )
    forward = "z = inner(x)\ntry:\n    y = check(x)\nexcept ValueError:\n    y = -x\nreturn y + z"
    findings = rewriter.rewrite_source(Example(forward, outside=outside).source(), target="export").findings
    assert [finding.status for finding in findings if finding.rule == "value-check"] == ["refused"]


def test_a_traced_check_shows_no_fields_of_its_format_string():
    forward = 'if x.sum() < 0:\n    raise ValueError("{} is below {limit}".format(x.sum(), limit=0))\nreturn x'
    assert '"... is below ..."' in rewriter.rewrite_source(Example(forward).source(), target="export").text
