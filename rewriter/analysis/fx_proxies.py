"""What torch.fx proxies can stand for, and which of the runtime's helpers ask about them."""

from __future__ import annotations

from rewriter.analysis import contracts
from rewriter.analysis.contracts import words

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
