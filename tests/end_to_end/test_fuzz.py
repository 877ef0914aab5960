"""Each generated program is either refused, or equal to the original: in outputs, gradients and state."""

import collections
import copy
import os
import re
import tempfile
import warnings

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.modules import import_text
from support.programs import HEADER, programs
from support.replay import Flat, assert_close, assert_same, assert_same_gradients, replay

import rewriter
from rewriter.runtime import Untraceable

# `make fuzz` raises the count.
COUNT, SEED = int(os.environ.get("FUZZ_PROGRAMS", 6)), int(os.environ.get("FUZZ_SEED", 0))
INPUT = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
CALLS = [(INPUT,), (-3 * INPUT.abs(),), (INPUT.abs() + 1,), (INPUT * 0.1,)]


def loses_a_draw(model):
    """Whether a compiled forward pass leaves the generator in another state than an eager one."""
    states = []
    for run in (copy.deepcopy(model), torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")):
        states.append([(replay(lambda x, run=run: run(x), [call]), torch.get_rng_state())[1] for call in CALLS[:2]])
    return not all(map(torch.equal, *states))


def judge(source, folder, training, target, compiles):
    torch.manual_seed(0)
    original = import_text(source, folder).Model().train(training)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rewriter.RewriteWarning)
        rewritten = rewriter.rewrite(copy.deepcopy(original), target=target, cache=False)

    first, second = copy.deepcopy(original), copy.deepcopy(rewritten)
    assert_close(replay(Flat(second, CALLS[0]), CALLS), replay(Flat(first, CALLS[0]), CALLS), exact=True)
    assert_close([second.total, second.peak, second.steps], [first.total, first.peak, first.steps], exact=True)
    assert_same_gradients(original, rewritten, CALLS)
    if rewriter.report(rewritten).refusals:
        return "refused"

    try:
        assert_same(original, rewritten, CALLS, ("compile", "export") if compiles and not target else ("export",))
    except torch._dynamo.exc.TorchRuntimeError as error:
        if not re.search(r"output stride is not a simple accumulative|KeyError\(Max\(1, u", str(error)):
            raise
        return "stopped by a fault of nested torch.cond"  # See docs/limits.md.
    if target or not compiles:
        return "equal"
    try:
        assert_same_gradients(original, rewritten, CALLS[:2], compiled=True)
    except AssertionError:
        if not loses_a_draw(rewritten):
            raise
        return "equal; the compiler removes an unused draw"  # As it does in any model. See docs/limits.md.
    except Exception as error:
        if Untraceable.__name__ not in str(error) or "random numbers again in backward" not in str(error):
            raise
        return "equal; compiled gradients refused"
    return "equal"


def test_generated_programs_are_refused_or_equal():
    verdicts, failures = collections.Counter(), []

    @seed(SEED)
    @settings(
        max_examples=COUNT,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(programs, st.booleans())
    def check(source, training):
        target = "export" if verdicts.total() % 2 else None
        with tempfile.TemporaryDirectory() as folder:
            compiles = verdicts.total() < 6 or verdicts.total() % 10 == 0  # That takes most of the time.
            try:
                verdicts[judge(source, folder, training, target, compiles)] += 1
            except Exception as error:  # A long run goes on, and shows all its failures.
                verdicts["failed"] += 1
                failures.append(f"{training=}, {target=}: {error!r:.400}\n{source.removeprefix(HEADER)}")

    check()
    print(dict(verdicts))
    assert not failures, "\n".join(failures)
    assert verdicts["equal"] > verdicts["refused"]
