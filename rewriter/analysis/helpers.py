"""What the analysis knows of the runtime's helpers, which it meets in code that was rewritten already.

`helper_calls.py` gives their results, and `fx_proxies.py` has the two tables that the rules for torch.fx share.
No other file of the analysis names a helper.
"""

from __future__ import annotations

import ast
import re

from rewriter.analysis import fx_proxies
from rewriter.analysis.contracts import RUNTIME, TRACERS, words
from rewriter.analysis.references import External
from rewriter.analysis.values import UNBOUND, Value, reference
from rewriter.runtime.aliases import current_name

# By dotted name.
GUARDS = {f"{RUNTIME}.is_tracing": TRACERS, f"{RUNTIME}.under_jax": words("jax")}
"""Tests for a tracer, and the tracers under which each is true."""
CAPTURES_SIZES = f"{RUNTIME}.captures_sizes"
NONE_TESTS = {f"{RUNTIME}.is_none": True, f"{RUNTIME}.is_some": False}
"""What each answers for `None`."""

# By last name.
WRAPPERS = words("emulate keep_real_size index_as_view")
"""These hand a tensor to the emulator, so that the operation on it is no blocker."""
SLICE_BOUNDS = words("as_slice_bound")
HARMLESS = words(
    "truth negate_truth negate contains both either select where detach_unless snapshot rollback_unless "
    "unwrapped attention_mask is_tracing under_jax underlying_data fold_constant torchax_share_views mask_sum "
    "is_none is_some is_unset divide_sizes recurrent counted_along tensor_where"
)
"""These are cheap and cannot fail, so a branch may run them needlessly."""
DRAWING = words("draw drop")
MUTATING = words("set_data advance extended")
"""These change their first argument in place."""

MAXIMUM = re.compile(r"\w+\.(any_length\(max\)|initial_capacity|capacity_for|at_least|room_for)")
"""What `growing-table` and `length-slice` call in the place of a maximum. The last two are names of release 0.1.0."""


def runtime_attribute(name: str) -> Value:
    """Return the value of `rt.name`."""
    if name == "UNBOUND":
        return UNBOUND
    return reference(External(fx_proxies.ALIASES.get(name, f"{RUNTIME}.{current_name(name)}")))


def calls_helper(node: ast.AST | None, names: frozenset[str]) -> bool:
    """Return whether `node`, by its text, is a call of one of these helpers."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), name)):
            return current_name(name) in names and owner.rstrip("_0123456789") in ("rt", "trace_rt")
    return False
