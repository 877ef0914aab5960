"""A branch may read views of one tensor through a container, which `torch.cond` rejects as it stands."""

import pytest
import torch
from support.rule_examples import calls, models

import rewriter
from rewriter.engine.rule import Example

CONTAINERS = {
    "chunks": ("parts = x.chunk(2, 1)", "parts[0] @ parts[1].T", "parts[1] @ parts[0].T"),
    "tuple": ("parts = (x[0], x[1])", "self.dense(parts[0]) + x", "self.dense(parts[1]) * x"),
    "dict": ("parts = {'a': x[0], 'b': x[1]}", "self.dense(parts['a'])", "self.dense(parts['b'])"),
    "nested": ("parts = [(x[0], 2), (x[1], 3)]", "self.dense(parts[0][0])", "self.dense(parts[1][0]) * parts[1][1]"),
}


def assert_same_when_decomposed(define, forward, **options):
    source = Example(forward, "self.dense = nn.Linear(4, 4)").source()
    original, model = models(define, source, source)
    rewriter.rewrite(model, **options)
    program = torch.export.export(model, calls()[0]).run_decompositions().module()
    torch.testing.assert_close([program(*call) for call in calls()], [original(*call) for call in calls()])


@pytest.mark.parametrize("target", [None, "export"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_items_that_share_memory(name, target, define):
    forward = "{}\nif x.sum() > 0:\n    y = {}\nelse:\n    y = {}\nreturn y".format(*CONTAINERS[name])
    assert_same_when_decomposed(define, forward, target=target)


@pytest.mark.parametrize("name", CONTAINERS)
def test_items_that_share_memory_in_an_emulated_branch(name, define):
    before, first, second = CONTAINERS[name]
    forward = (
        f"{before}\ny = None\nif x.sum() > 0:\n    y = {first} + {second}\nreturn x.sum() if y is None else y.sum()"
    )
    assert_same_when_decomposed(define, forward)


def test_optional_tensors_that_share_memory(define):
    forward = """
    a = x[0] if x.sum() > 0 else None
    b = x[1] if x.max() > 1 else None
    if a is not None and b is not None:
        x = self.dense(a) + b + x
    return x
    """
    assert_same_when_decomposed(define, forward)


def test_separate_items_keep_the_plain_form():
    forward = "parts = (x + 1, x * 2)\nif x.sum() > 0:\n    x = parts[0] @ parts[1].T @ x\nreturn x"
    assert "torch.cond(" in rewriter.rewrite_source(Example(forward).source(), target="export").text


@pytest.mark.parametrize("target", [None, "export"])
@pytest.mark.parametrize("arm", ["x @ x.T @ x", "x @ x.mT @ x", "x @ self.dense.weight.T @ self.dense.weight"])
def test_a_tensor_beside_its_transpose_at_other_sizes(arm, target, define):
    source = Example(f"if x.sum() > 0:\n    x = {arm}\nreturn x", "self.dense = nn.Linear(4, 4)").source()
    original, model = models(define, source, source)
    rewriter.rewrite(model, target=target)
    exported = torch.export.export(model, calls()[0], dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    program, inputs = exported.run_decompositions().module(), [torch.rand(5, 4), -torch.rand(2, 4)]
    torch.testing.assert_close([program(x) for x in inputs], [original(x) for x in inputs])
