"""What torch.fx proxies can stand for, and the results of the runtime's helpers for them."""

from __future__ import annotations

from collections.abc import Callable

from rewriter.analysis import contracts, libraries
from rewriter.analysis.contracts import words
from rewriter.analysis.facts import CallSite
from rewriter.analysis.values import SHAPE, STATIC, Kind, Value, container_of, join, join_all, map_parts

TRAITS = contracts.STATIC_MEMBERS - {"training"}
RANKS = words("dim ndim ndimension")
TAKE_PYTHON_VALUES = ("numpy.", "torch.is_autocast", "torch.get_autocast", "torch.autocast", "torch.amp.")
TRAIT_FUNCTIONS = words("torch.finfo torch.iinfo torch.is_floating_point torch.is_complex torch.promote_types")
PROXIED_TYPES = words(
    "Tensor Parameter Size dtype device int float bool str tuple list Number Integral Sequence Iterable"
)
TAKE_SIZES = words("view reshape expand repeat tile zeros ones empty rand randn new_zeros new_ones new_empty")
NEW_TENSORS = contracts.FACTORIES | words(
    "eye linspace clone new_zeros new_ones new_full zeros_like ones_like empty_like full_like"
)
RECORDED_BUILTINS = frozenset(f"builtins.{name}" for name in words("int float bool round min max sum divmod"))
ITERATING_BUILTINS = frozenset(f"builtins.{name}" for name in words("list tuple reversed enumerate zip map iter"))

ALIASES = {
    "fx_isinstance": "builtins.isinstance",
    "fx_hasattr": "builtins.hasattr",
    "fx_getattr": "builtins.getattr",
    "fx_callable": "builtins.callable",
    "fx_is_tensor": "torch.is_tensor",
}
"""The analysis reads each of these helpers as the function that it replaces."""
ANSWERS = words("fx_bool fx_value fx_known fx_items fx_holds fx_rejects")
"""Helpers whose result is no proxy."""


def helper_result(site: CallSite, run: Callable[[Value, tuple[Value, ...]], Value]) -> Value | None:
    """`run` calls a function that was passed to the helper."""
    name, args = site.operation, site.args
    if not name.startswith("fx_") or not args:
        return None
    if name in ("fx_holds", "fx_rejects"):
        return STATIC.but(**{"true_under" if name == "fx_holds" else "false_under": frozenset(["fx"])})
    if name == "fx_bool":
        return STATIC
    if name in ("fx_value", "fx_known"):
        return _answered(args[0])
    if name == "fx_not":
        return SHAPE
    if name in ("fx_and", "fx_or") and len(args) == 2:
        return join_all([SHAPE, args[0], run(args[1], ())])
    if name == "fx_choice" and len(args) > 2:
        operands = args[3].parts() if len(args) > 3 else ()
        return join(run(args[1], operands), run(args[2], operands))
    if name == "fx_operate" and len(args) == 3:
        is_update = not set(args[1].names()) & words("== != <= >=") and any("=" in s for s in args[1].names())
        return join(args[0], libraries.combined(args[0], args[2])) if is_update else SHAPE
    if name == "fx_tuple":
        return container_of(join_all([SHAPE, *(part for arg in args for part in arg.parts())]))
    return args[0] if name in ("fx_operand", "fx_lifted", "fx_function", "fx_items") else None


def _answered(value: Value) -> Value:
    kind = value.kind & ~(Kind.SHAPE | Kind.INPUT | Kind.HOST)
    return map_parts(value if kind == value.kind else value.but(kind=kind | Kind.STATIC), _answered)
