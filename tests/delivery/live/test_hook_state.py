"""Export drops what a forward hook keeps, so the report names such a hook."""

import functools

import pytest
import torch

import rewriter

HOOKS = """
import torch

SEEN, LAST = [], 0.0

def counts(module, args, output):
    module.calls += 1

def smooths(module, args, output):
    global LAST
    output, LAST = output + LAST, output.mean()
    return output

def sums(seen, module, args, output):
    seen.append(output.mean())
    output.add_(sum(seen))

class Average:
    mean = 0.0

    def __call__(self, module, args, output):
        self.mean = 0.5 * self.mean + output.mean()
        return output - self.mean

def collects(module, args, output):
    SEEN.append(output)
    module.last = output
    return output * 2

def scales(module, args, output):
    parts = [output]
    parts.append(output * 2)
    output = sum(parts)
    return output.mul_(2)
"""


def refusals(hook, **options):
    layer = torch.nn.Linear(2, 2)
    layer.register_forward_hook(hook)
    return rewriter.report(rewriter.rewrite(torch.nn.Sequential(layer), **options)).refusals


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda hooks: hooks.counts, "module.calls"),
        (lambda hooks: hooks.smooths, "LAST"),
        (lambda hooks: functools.partial(hooks.sums, []), "seen"),
        (lambda hooks: hooks.Average(), "self.mean"),
    ],
)
def test_a_hook_that_keeps_state_is_refused_for_export(define, make, kept):
    hooks = define(HOOKS)
    assert not refusals(hooks.collects)
    with pytest.warns(rewriter.RewriteWarning, match=f"A hook keeps `{kept}`"):
        assert "export" in refusals(make(hooks))[0].blocks
    assert not refusals(make(hooks), target="compile")


def test_a_hook_that_changes_only_its_own_values_is_accepted(define):
    assert not refusals(define(HOOKS).scales)


def test_an_attribute_that_a_hook_leaves_for_forward_is_refused(define):
    module = define(
        HOOKS
        + """
class Delay(torch.nn.Module):
    last = 0.0

    def forward(self, x):
        return x + self.last
"""
    )
    model = module.Delay()
    model.register_forward_hook(module.collects)
    with pytest.raises(rewriter.RefusedError, match="A hook keeps `module.last`"):
        rewriter.rewrite(model, strict=True)
    rewriter.rewrite(model, strict=True, skip="outside-state")
