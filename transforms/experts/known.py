"""What can be known of a value when a selection is empty."""

from __future__ import annotations

import ast
import dataclasses


@dataclasses.dataclass(eq=False)
class Known:
    """What is known of a value when no rows are selected. Any but the constants below is an ordinary value."""

    meaning: str = "an ordinary value"
    is_item: bool = False
    """Whether it is an attribute, or one item of something, and so has no rows that must match a selection."""


EMPTY = Known("a tensor with no elements, or a tuple of those")
FALSE = Known("a boolean mask that selects nothing")
ZEROS = Known("a tensor of zeros, of any dtype")
ZERO = Known("a count of 0")
STATISTIC = Known("computed over no rows: it may be NaN, which would reach the gradient of a weight")
ID = Known("an id that does not occur", is_item=True)
SPECIAL = (EMPTY, FALSE, ZEROS, ZERO, STATISTIC)


class MayMatter(Exception):
    """The code at `node` may change something, or fail, on no rows."""

    def __init__(self, node: ast.AST) -> None:
        self.node = node
