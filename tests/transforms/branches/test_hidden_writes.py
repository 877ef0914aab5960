"""A branch whose write cannot be undone must be refused: traced, it would happen on every call."""

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

INIT = """
self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
self.register_buffer("total", torch.zeros(4))
self.table, self.factor = {"bias": torch.ones(4)}, 1.0
"""
RESULT = "return self.layers[0](y) * self.factor + self.total + self.table['bias'] + float(host[0])"
CALLS = [(torch.full((3, 4), value),) for value in (-1.0, 2.0, -3.0, 4.0)]


def models(define, write):
    forward = f"y, host = x.clone(), np.ones(1)\nif x.sum() > 0:\n    {write}\n{RESULT}"
    module = define(Example(forward, INIT, "import heapq\nimport operator\nimport typing").source())
    built = []
    for _ in range(2):
        torch.manual_seed(0)
        built.append(module.Model().eval())
    return built


@pytest.mark.parametrize(
    "write",
    [
        "self.table['bias'] = self.table['bias'] + 1",
        "self._buffers['total'] = self.total + 1",
        "bias = self.table['bias']; bias.add_(1)",
        "total = self.get_buffer('total'); total += 1",
        "for tensor in self.buffers(): tensor.add_(1)",
        "[tensor.add_(1) for tensor in self.buffers()]",
        "for weight in self.layers.parameters(): weight.data.mul_(0.5)",
        "for layer in self.layers: layer.bias.data.add_(1)",
        "self.layers[0].load_state_dict(self.layers[1].state_dict())",
        "self.layers.train()",
        "_ = self.layers[0].train()",
        "object.__setattr__(self, 'factor', 2.0)",
        "z = F.dropout(y, 1.0, True, True)",
        "host[0] = 2",
        "np.add(host, 2, out=host)",
        "heapq.heappush([], 1)",
    ],
)
def test_the_branch_is_refused_and_runs_as_before(define, write):
    original, rewritten = models(define, write)
    with pytest.warns(rewriter.RewriteWarning, match="depends on tensor values"):
        rewriter.rewrite(rewritten)
    assert_same(original, rewritten, CALLS, ("eager",))


@pytest.mark.parametrize(
    "write",
    [
        "y.__setitem__(0, 1.0)",
        "y.__iadd__(1)",
        "operator.imul(y, 2)",
        "z = +y; z += 1",
        "z = typing.cast(torch.Tensor, y); z += 1",
        "y = y - 5; z = F.relu(y, True)",
        "z = F.hardtanh(y, 0.0, 0.5, True)",
    ],
)
def test_an_indirect_write_happens_only_where_it_is_taken(define, write):
    original, rewritten = models(define, write)
    assert_same(original, rewriter.rewrite(rewritten), CALLS, ("eager", "compile", "export"))


def test_a_function_that_map_calls_is_not_run_needlessly():
    forward = "y = x.clone()\nif x.sum() > 0:\n    x = list(map(grow, [y]))[0]\nreturn x + y"
    source = Example(forward, outside="def grow(x):\n    return x.add_(1)").source()
    assert "rt.where" not in rewriter.rewrite_source(source).text


def test_an_activation_that_works_in_place_writes_only_where_it_is_taken(define):
    forward = "y = x - 3\nif x.sum() > 0:\n    x = self.activation(y)\nreturn x + y"
    model = define(Example(forward, "self.activation = nn.ReLU(inplace=True)").source()).Model
    assert_same(model(), rewriter.rewrite(model()), CALLS, ("eager", "compile", "export"))


def test_a_branch_that_reads_a_counting_property_is_refused(define):
    source = Example("if x.sum() > 0:\n    x = x * self.ticket\nreturn x", "self.count = 0").source()
    source += "\n    @property\n    def ticket(self):\n        self.count += 1\n        return self.count\n"
    with pytest.warns(rewriter.RewriteWarning, match="a property that writes"):
        rewriter.rewrite(define(source).Model())


def lazily_filled(define, before, value):
    lines = [before, "if not hasattr(self, 'cache'):", f"    self.cache = {value}", "self.last = x + self.cache"]
    forward = "self.last = x\nif x.sum() > 0:\n" + "".join(f"    {line}\n" for line in lines) + "return self.last"
    return define(Example(forward).source()).Model


def test_a_cache_that_a_branch_fills_never_holds_a_placeholder(define):
    model = lazily_filled(define, "pass", "torch.arange(4.0) @ torch.full((4, 4), 2.0)")
    assert_same(model(), rewriter.rewrite(model(), strict=True), CALLS, ("eager", "compile", "onegraph", "export"))


@pytest.mark.parametrize(
    ("before", "value"),
    [
        ("table = torch.arange(4.0) @ torch.full((4, 4), 2.0)", "table + 1"),
        ("table = torch.zeros(4); table[1] = 3", "table"),
    ],
)
def test_a_cache_that_needs_the_guarded_part_of_a_branch_is_refused(define, before, value):
    model = lazily_filled(define, before, value)
    with pytest.warns(rewriter.RewriteWarning, match="fills `cache`"):
        rewritten = rewriter.rewrite(model())
    assert_same(model(), rewritten, CALLS, ("eager",))


@pytest.mark.parametrize(
    ("result", "is_guarded"), [("torch.ones(4)", False), ("table['bias']", True), ("[table['bias']][0]", True)]
)
def test_a_helper_lends_only_what_it_did_not_make(result, is_guarded):
    forward = "if x.sum() > 0:\n    y, step = helper(x, self.table)\n    y += step\n    x = x + y\nreturn x"
    source = Example(forward, INIT, f"def helper(x, table):\n    y = {result}\n    return y, 1").source()
    assert ("rt.where" not in rewriter.rewrite_source(source).text) is is_guarded


PASSING_ON = """
def zero(tensor):
    tensor.zero_()

def zero_each(tensors):
    for tensor in tensors:
        tensor.zero_()

def zero_all(*tensors):
    zero_each(tensors)

def zero_named(**tensors):
    tensors["tensor"].zero_()

def relay(*args, **kwargs):
    return zero(*args, **kwargs)
"""


def passing_on(define, write):
    forward = f"y = x * 2\nheld = (y,)\nif x.sum() > 0:\n    {write}\n    x = x + 1\nreturn x + y"
    return define(Example(forward, outside=PASSING_ON).source()).Model


@pytest.mark.parametrize(
    "write", ["zero_all(y)", "zero_each([y])", "zero_named(tensor=y)", "relay(y)", "relay(tensor=y)"]
)
def test_a_write_that_a_callee_makes_in_a_container_happens_only_where_it_is_taken(define, write):
    model = passing_on(define, write)
    assert_same(model(), rewriter.rewrite(model(), strict=True), CALLS, ("eager", "export"))


@pytest.mark.parametrize("write", ["zero(*held)", "zero_each(held)", "relay(*held)"])
def test_a_write_to_the_items_of_an_outer_container_is_refused(define, write):
    with pytest.raises(rewriter.RefusedError, match="changes `held` in place"):
        rewriter.rewrite(passing_on(define, write)(), strict=True)


INDIRECT = """
import dataclasses
import functools

def apply(function, tensor):
    return function(tensor)

@dataclasses.dataclass
class Box:
    tensor: torch.Tensor

    def __iadd__(self, amount):
        self.tensor.add_(amount)
        return self

    def __enter__(self):
        self.tensor.add_(1)

    def __exit__(self, *error):
        pass

class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.mul_(3)
"""


def indirectly(define, before, write):
    forward = f"y = x * 2\n{before}\nif x.sum() > 0:\n    {write}\n    x = x + 1\nreturn x + y"
    return define(Example(forward, "self.clip = functools.partial(F.hardtanh, inplace=True)", INDIRECT).source()).Model


@pytest.mark.parametrize(
    ("before", "write"),
    [
        ("", "z = apply(lambda t: t.zero_(), y)"),
        ("", "z = functools.reduce(torch.Tensor.add_, [y, x])"),
        ("", "z = getattr(y, 'zero_')()"),
        ("", "z = Triple.apply(y)"),
        ("clear = y.zero_", "z = clear()"),
        ("clip = functools.partial(F.hardtanh, inplace=True)", "z = clip(y)"),
        ("options = dict(out=y)", "z = torch.add(x, 5, **options)"),
        ("box = Box(y)", "box += 1"),
        ("box = Box(y)", "box.tensor += 1"),
        ("box = Box(y)", "with box: pass"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(define, before, write):
    with pytest.raises(rewriter.RefusedError, match="in place"):
        rewriter.rewrite(indirectly(define, before, write)(), strict=True)


@pytest.mark.parametrize("write", ["z = torch.ops.aten.zero_.default(y)", "z = self.clip(y)"])
def test_an_overload_and_a_partial_function_write_only_where_they_are_taken(define, write):
    model = indirectly(define, "", write)
    assert_same(model(), rewriter.rewrite(model(), strict=True), CALLS, ("eager", "export"))
