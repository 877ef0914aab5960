"""Check JAX functions and Flax modules: the original without `jit`, against the rewritten one under it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from rewriter.checker.blame import blame
from rewriter.checker.call_results import OutOfTime, cpu_limit
from rewriter.checker.calls import Call
from rewriter.checker.numbers import GRADIENT, HALF, TRACED, Leaves, compare
from rewriter.checker.results import CheckReport, Comparison, Mismatch
from rewriter.checker.settings import Settings
from rewriter.errors import UsageError
from rewriter.models.failures import one_line

_VARIATIONS: dict[str, Callable[[Any], Any]] = {
    "set to zero": jnp.zeros_like,
    "negated": jnp.negative,
    "made positive": jnp.abs,
    "made negative": lambda x: -jnp.abs(x),
    "times 10": lambda x: x * 10,
    "times 0.01": lambda x: x * 0.01,
}
_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class _Pure:
    """A model as pure functions. `apply(weights, state, call)` gives the output and the next state."""

    init: Callable[[Call], tuple[Any, Any]]
    apply: Callable[[Any, Any, Call], tuple[Any, Any]]


def _pure(model: Any) -> _Pure:
    """Express a linen module, an nnx module or a function as pure functions."""
    linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
    if linen and isinstance(model, linen.Module):
        keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

        def init(call: Call) -> tuple[Any, Any]:
            variables = dict(model.init(keys, *call.args, **call.kwargs))
            return variables.pop("params", {}), variables

        def apply(weights: Any, state: Any, call: Call) -> tuple[Any, Any]:
            variables = {"params": weights, **state}
            return model.apply(variables, *call.args, **call.kwargs, rngs=keys, mutable=list(state))

        return _Pure(init, apply)
    if nnx and isinstance(model, nnx.Module):
        graph, *parts = nnx.split(nnx.clone(model), nnx.Param, ...)

        def apply_merged(weights: Any, state: Any, call: Call) -> tuple[Any, Any]:
            merged = nnx.merge(graph, weights, state, copy=True)
            return call.on(merged), nnx.split(merged, nnx.Param, ...)[2]

        return _Pure(lambda call: tuple(parts), apply_merged)
    return _Pure(lambda call: ({}, {}), lambda weights, state, call: (call.on(model), state))


def _clearing_checkpoint_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it clears the cache of `jax.checkpoint` after each call.

    That cache keeps the tracers of a Flax scope, which must not count as a leak of the model's.
    """

    def run(*arguments: Any) -> Any:
        result = function(*arguments)
        cache = getattr(sys.modules.get("jax._src.ad_checkpoint"), "_dyn_args_fun_cached", None)
        getattr(cache, "cache_clear", jax.clear_caches)()
        return result

    return run


class _Runner:
    """One model with its state. Arrays are traced; flags, numbers and strings stay Python values."""

    def __init__(self, model: Any, jitted: bool) -> None:
        pure = _pure(model)
        self.pure, self.jitted = (
            _Pure(_clearing_checkpoint_cache(pure.init), _clearing_checkpoint_cache(pure.apply)),
            jitted,
        )
        self.weights: Any = None
        self.state: Any = None
        self.compiled: dict[Any, Any] = {}

    def start(self, call: Call) -> Leaves:
        self.weights, self.state = self._run("init", lambda weights, state, call: self.pure.init(call), call)
        return _leaves({"weights": self.weights, "state": self.state}, "initial ")

    def outputs(self, call: Call) -> Leaves:
        output, self.state = self._run("apply", self.pure.apply, call)
        return _leaves({"output": output, "state": self.state}, "")

    def gradients(self, call: Call, forward_mode: bool) -> Leaves:
        def differentiate(weights: Any, state: Any, call: Call) -> Any:
            floats, rebuild = _split(call, _is_float)

            def loss(wrt: Any) -> Any:
                output = self.pure.apply(wrt["weights"], state, rebuild(wrt["arguments"]))[0]
                return sum((jnp.sum(y * _uneven(y)) for y in jax.tree.leaves(output) if _is_float(y)), 0.0)

            wrt = {"weights": weights, "arguments": floats}
            if forward_mode:
                return {"one direction": jax.jvp(loss, (wrt,), (jax.tree.map(_uneven, wrt),))[1]}
            return jax.grad(loss)(wrt)

        return _leaves(self._run(f"gradient {forward_mode}", differentiate, call), GRADIENT)

    def _run(self, purpose: str, function: Callable[[Any, Any, Call], Any], call: Call) -> Any:
        arrays, rebuild = _split(call, _is_array)
        arrays = [jnp.asarray(array) for array in arrays]
        if not self.jitted:
            with jax.disable_jit(), cpu_limit(_SECONDS):
                return function(self.weights, self.state, rebuild(arrays))
        key = (purpose, repr(rebuild([None] * len(arrays))))
        if key not in self.compiled:
            self.compiled[key] = jax.jit(lambda weights, state, arrays: function(weights, state, rebuild(arrays)))
        with jax.checking_leaks():
            return self.compiled[key](self.weights, self.state, arrays)


def check_jax(original: Any, rewritten: Any, calls: list[Call], settings: Settings) -> CheckReport:
    """Compare the initial variables, the outputs and the gradients, up to the first mismatch."""
    eager, jitted = _Runner(original, jitted=False), _Runner(rewritten, jitted=True)
    try:
        initial = eager.start(calls[0])
    except Exception as error:
        raise UsageError(f"the original rejects the first call: {one_line(error)}") from error
    given = [(f"call {number}", call) for number, call in enumerate(calls)]
    varied = list(_varied(calls)) if settings.explore else []
    gaps: list[str] = []

    def outputs(call: Call) -> tuple[Leaves, Callable[[], Leaves]]:
        return eager.outputs(call), lambda: jitted.outputs(call)

    def gradients(call: Call) -> tuple[Leaves, Callable[[], Leaves]]:
        try:
            got = jitted.gradients(call, forward_mode=False)
        except Exception as error:
            if "Reverse-mode differentiation does not work" in str(error):
                gaps.append("Reverse-mode gradients, which lax.while_loop lacks: forward mode was compared instead.")
                return eager.gradients(call, forward_mode=True), lambda: jitted.gradients(call, forward_mode=True)
            return eager.gradients(call, forward_mode=False), lambda: jitted.gradients(call, forward_mode=False)
        return eager.gradients(call, forward_mode=False), lambda: got

    accepted: list[tuple[str, Call]] = []  # The comparison of outputs fills it.
    parts: list[tuple[str, Any, list[tuple[str, Call]]]] = [
        ("initial variables", lambda call: (initial, lambda: jitted.start(call)), given[:1]),
        ("outputs under jit", outputs, given + varied),
        ("gradients under jit", gradients, accepted),
    ]
    comparisons, mismatches = [], []
    for name, action, steps in parts:
        settings.progress(name)
        comparison, mismatch, done, refusal = _compare(name, action, steps)
        if action is outputs:
            if not done and not mismatch:
                raise UsageError(f"the original rejects every call: {refusal}")
            accepted += done
            if refusal:
                gaps.append("Calls that the original rejects: jit keeps no checks of values.")
        if initial or action is outputs or action is gradients or mismatch:
            comparisons.append(comparison)
        if mismatch:
            mismatches.append(mismatch)
            break
    return CheckReport(
        getattr(original, "__name__", type(original).__name__),
        tuple(comparisons),
        tuple(mismatches),
        gaps=(*dict.fromkeys(gaps), "Inputs unlike the given calls."),
        tolerances={"float32": TRACED.limit, **{str(d).removeprefix("torch."): t.limit for d, t in HALF.items()}},
        versions={"jax": jax.__version__},
    )


def _compare(
    name: str, action: Any, steps: list[tuple[str, Call]]
) -> tuple[Comparison, Mismatch | None, list[tuple[str, Call]], str]:
    """Compare the models on each step. Also return the steps that the original got through, and its last error."""
    done: list[tuple[str, Call]] = []
    difference, refusal = 0.0, ""
    for label, call in steps:
        try:
            expected, run = action(call)
        except (Exception, OutOfTime) as error:
            refusal = one_line(error, 120)
            continue
        try:
            halves = [t for dtype, t in HALF.items() if str(dtype).removeprefix("torch.") in _dtypes(expected)]
            verdict = compare(expected, run(), halves[0] if halves else TRACED)
            difference, fault, source = max(difference, verdict.difference), verdict.fault, ""
        except Exception as error:
            fault, source = f"raises {one_line(error, 200)}", blame(error)
        done.append((label, call))
        if fault:
            mismatch = Mismatch(name, label, fault, source=source)
            return Comparison(name, "differs", len(done), 0, difference, label), mismatch, done, refusal
    comparison = Comparison(name, "equal" if done else "not run", len(done), 0, difference, "" if done else refusal)
    return comparison, None, done, refusal


def _dtypes(leaves: Leaves) -> set[str]:
    return {value for path, value in leaves.items() if path.startswith("the dtype of ")}


def _varied(calls: list[Call]) -> Iterator[tuple[str, Call]]:
    floats, rebuild = _split(calls[0], _is_float)
    for label, change in _VARIATIONS.items():
        for index in range(min(len(floats), 4)):
            changed = [change(x) if i == index else x for i, x in enumerate(floats)]
            yield f"call 0 with float array {index} {label}", rebuild(changed)


def _is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, np.generic))


def _is_float(value: Any) -> bool:
    return _is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _uneven(array: Any) -> Any:
    return jnp.cos(jnp.arange(array.size)).reshape(array.shape).astype(array.dtype)


def _split(call: Call, wanted: Callable[[Any], bool]) -> tuple[list[Any], Callable[[list[Any]], Call]]:
    """Take some leaves out of a call, and return a function that puts others in their place."""
    leaves, tree = jax.tree.flatten((call.args, dict(call.kwargs)))
    places = [index for index, leaf in enumerate(leaves) if wanted(leaf)]
    rest = [None if wanted(leaf) else leaf for leaf in leaves]

    def rebuild(values: list[Any]) -> Call:
        filled = dict(zip(places, values, strict=True))
        return Call(*jax.tree.unflatten(tree, [filled.get(index, leaf) for index, leaf in enumerate(rest)]))

    return [leaves[index] for index in places], rebuild


def _leaves(tree: Any, prefix: str) -> Leaves:
    found: Leaves = {}
    for keys, value in jax.tree.leaves_with_path(tree):
        path = prefix + jax.tree_util.keystr(keys, simple=True, separator=".")
        array = jnp.asarray(value)
        found[f"the dtype of {path}"] = str(array.dtype)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        kind = np.float64 if _is_float(array) else np.int64
        if jnp.iscomplexobj(array):
            kind = np.complex128
        found[path] = torch.from_numpy(np.array(array).astype(kind))
    return found
