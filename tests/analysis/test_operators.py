"""The entries of torch's `op_db` and `module_db`, each in a branch beside a write in place: exact, or refused.

A seeded sample runs here, and `make test-operators` runs them all.
"""

import contextlib
import copy
import os
import random
import warnings
from pathlib import Path

import pytest
import torch
from support.modules import import_file
from support.replay import tensors_in

import rewriter
from rewriter.analysis import contracts
from rewriter.analysis.operators import TABLES

SHARES = 64
CHOSEN = range(SHARES) if os.environ.get("ALL_OPERATORS") else [random.Random(0).randrange(SHARES)]
# The call before the branch shows a missed view. The one inside shows a missed write or draw.
SOURCE = """
import torch


def first(result):
    return result[0] if isinstance(result, (tuple, list)) else result


class Model(torch.nn.Module):
    always = False

    def forward(self, flag, x, {parameters}):
        y = x.clone()
        early = {early}
        total = flag * 2
        if self.always or flag.sum() > 0:
            y.mul_(0.5)
            late = {call}
            total = total + first(early).abs().sum() + first(late).abs().sum()
        return total + y.sum()
"""


@pytest.fixture(scope="module")
def table():
    return import_file(Path(__file__).parents[2] / "benchmarks/operator_table.py")


def test_the_tables_hold_all_that_the_schemas_say(table):
    assert {key: names - TABLES[key] for key, names in table.from_schemas().items() if names - TABLES[key]} == {}
    assert {key: TABLES[key] for key in table.from_layers(TABLES)} == table.from_layers(TABLES)
    assert TABLES["writing"] == set(contracts.HIDDEN_WRITES)


def written(define, callee, args, kwargs, layer=None):
    """The model, and its tensors. The call's other arguments are globals of its module."""
    given = {f"arg{index}": value for index, value in enumerate(args[1:])} | {f"kw_{k}": v for k, v in kwargs.items()}
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    passed = [f"{name[3:]}={name}" if name.startswith("kw_") else name for name in given]
    early, call = (
        f"{own}{callee}({', '.join(passed)})" if callee[0] == "." else f"{callee}({', '.join([own, *passed])})"
        for own in ("y.detach()", "y")
    )
    module = define(SOURCE.format(parameters=", ".join(tensors), early=early, call=call))
    vars(module).update(given)
    model = module.Model()
    model.layer = layer
    return model, [args[0], *tensors.values()]


def results(model, tensors, **compiling):
    torch._dynamo.reset()
    run = torch.compile(model, backend="aot_eager", **compiling) if compiling else model
    for flag in (1.0, -1.0):
        x, *others = (tensor.detach().clone() for tensor in tensors)
        torch.manual_seed(0)
        total = run(torch.full((2,), flag), x.requires_grad_(), *others)
        yield [total.detach(), *torch.autograd.grad(total.sum(), x), *others, *copy.deepcopy(list(model.buffers()))]


def verdict(model, tensors):
    try:
        wanted = list(results(copy.deepcopy(model), tensors))
    except Exception:
        return "no sample"  # Such as an entry that has no public name, or no backward.
    try:
        rewritten = rewriter.rewrite(copy.deepcopy(model), strict=True, cache=False)
    except rewriter.RefusedError:
        return "refused"
    try:
        got = list(results(rewritten, tensors, fullgraph=True))
    except Exception:
        return "stops the tracer"
    if agree(got, wanted):
        return "exact"
    # torch.compile itself copies where some operations, such as a dropout of rate zero, return their input.
    model.always = True
    unbranched = next(results(model, tensors, fullgraph=True))
    return "as stock compiles it" if agree(got, [unbranched, wanted[1]]) else "WRONG"


def agree(got, wanted):
    pairs = zip(tensors_in(got), tensors_in(wanted), strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs)


def operator_models(define, entries):
    for entry in (entry for entry in entries if torch.float32 in entry.dtypes and "empty" not in entry.name):
        is_method = "." not in entry.name and not callable(getattr(torch, entry.name, None))
        samples = entry.sample_inputs("cpu", torch.float32)
        with contextlib.suppress(StopIteration):
            sample = next(s for s in samples if isinstance(s.input, torch.Tensor) and s.input.numel() > 1)
            callee = f".{entry.name}" if is_method else f"torch.{entry.name}"
            yield entry.full_name, *written(define, callee, (sample.input, *sample.args), sample.kwargs)


def layer_models(define, entries):
    for entry in entries:
        for sample in entry.module_inputs_func(entry, "cpu", torch.float32, False, True):
            built, call = sample.constructor_input, sample.forward_input
            if call is not None and call.args and tensors_in(call.args[:1]) and call.args[0].numel() > 1:
                layer = entry.module_cls(*built.args, **built.kwargs)
                if entry.is_lazy:
                    layer(*call.args, **call.kwargs)
                layer.requires_grad_(False)
                yield entry.name, *written(define, "self.layer", call.args, call.kwargs, layer)
                break


@pytest.mark.parametrize("share", CHOSEN)
def test_no_entry_is_wrong(share, define, table):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    entries = op_db[share::SHARES]
    assert not [names for key, names in table.from_operator_samples(entries).items() if not names <= TABLES[key]]
    models = [*operator_models(define, entries), *layer_models(define, module_db[share::SHARES])]
    verdicts = {name: verdict(model, tensors) for name, model, tensors in models}
    print(verdicts)
    assert "exact" in verdicts.values() and "WRONG" not in verdicts.values(), verdicts
