"""Recognises the ids that occur, as `nonzero` or `unique` finds them, and the rows that each of them selects."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis.host_reads import index_parts
from rewriter.engine.subject import Subject
from rewriter.transforms.sizes.origins import integer, operation_of, origin

# `bincount-length` and `static-bincount` report the same blocker, and have the same consequence.
BINCOUNT_REASON = "Tensor values decide the length of `bincount`."
BINCOUNT_NOTE = "A traced model rejects an id that is not below that length."
_FLATTENING = [("flatten", []), ("view", [-1]), ("reshape", [-1]), ("squeeze", [-1]), ("squeeze", [1])]


@dataclasses.dataclass(frozen=True)
class Hits:
    """The ids that a loop runs over, found in a `mask` with one slice for each id, or in a tensor of `ids`."""

    is_column: bool
    """Whether each item is a tensor of shape `(1,)`, as `nonzero` gives."""
    counts: ast.expr | None = None
    """The argument of `nonzero`, which must be a vector."""
    mask: ast.expr | None = None
    reduced: tuple[int, ...] = ()
    """The dimensions of the mask that the counts run over."""
    ids: ast.expr | None = None
    classes: ast.expr | None = None
    """The number of classes, where `one_hot` has checked the ids against it."""

    @property
    def rank(self) -> int:
        return len(self.reduced) + 1

    @property
    def axis(self) -> int:
        """The dimension of the mask that runs over the ids."""
        return min(set(range(self.rank)) - {dim % self.rank for dim in self.reduced})

    def position_in(self, node: ast.Subscript) -> ast.expr | None:
        """Return the index that `node` gives for the axis of the ids, if it takes all of the other dimensions."""
        parts = index_parts(node)
        given = [part for part in parts if ast.unparse(part) not in (":", "...")]
        if len(given) != 1:
            return None
        at = parts.index(given[0])
        from_end = any(ast.unparse(part) == "..." for part in parts[:at])
        return given[0] if self.axis == (self.rank - len(parts) + at if from_end else at) else None


def hits_of(subject: Subject, items: ast.expr) -> Hits | None:
    """Describe `items` if they are the ids that occur, as `unique`, or `nonzero` of counts, gives them."""
    node, is_flat = _unwrapped(subject, items)
    operation, arguments = operation_of(subject, node)
    if operation == "unique" and len(arguments) == 1:
        return Hits(False, ids=arguments[0])
    if not is_flat and (operation == "where" or len(arguments) > 1):
        return None  # A tuple.
    if operation not in ("nonzero", "argwhere") and (operation != "where" or len(arguments) != 1):
        return None
    counts = arguments[0]
    operation, arguments = operation_of(subject, _counts_in(subject, counts))
    if operation == "bincount" and "weights" not in ast.unparse(origin(subject, counts)) and len(arguments) < 3:
        return Hits(not is_flat, ids=arguments[0])
    if operation not in ("sum", "any", "count_nonzero") or len(arguments) != 2:
        return None
    dims = [integer(dim) for dim in (arguments[1].elts if isinstance(arguments[1], ast.Tuple) else arguments[1:])]
    hits = Hits(not is_flat, counts, arguments[0], tuple(dim for dim in dims if dim is not None))
    if None in dims or len({dim % hits.rank for dim in hits.reduced}) != len(dims):
        return None
    operation, encoded = operation_of(subject, origin(subject, arguments[0]))
    if operation == "one_hot" and len(encoded) == 2 and hits.axis == hits.rank - 1 and integer(encoded[1]) != -1:
        return dataclasses.replace(hits, ids=encoded[0], classes=encoded[1])
    return hits


def _unwrapped(subject: Subject, node: ast.expr) -> tuple[ast.expr, bool]:
    """Return the call that found the items, and whether its column was flattened since."""
    is_flat = False
    while True:
        node = origin(subject, node)
        operation, arguments = operation_of(subject, node)
        given = [integer(argument) for argument in arguments[1:]]
        if isinstance(node, ast.Subscript):
            index = ast.unparse(node.slice).strip("()")
            inner, options = operation_of(subject, origin(subject, node.value))
            is_tuple = inner == "where" or (inner == "nonzero" and ast.unparse(options[-1]) == "True")
            if index not in (("0",) if is_tuple else (":", ":, 0", "..., 0")):
                return node, is_flat
            node, is_flat = node.value, is_flat or index != ":"
        elif operation in ("tolist", "cpu", "detach") and not given:
            node = arguments[0]
        elif (operation, given) in _FLATTENING:
            node, is_flat = arguments[0], True
        else:
            return node, is_flat


def _counts_in(subject: Subject, node: ast.expr) -> ast.expr:
    """Return `counts` for `counts > 0` and its other spellings, and anything else as it is."""
    node = origin(subject, node)
    operation, arguments = operation_of(subject, node)
    match node:
        case ast.Compare(left=counts, ops=[ast.Gt() | ast.NotEq()], comparators=[ast.Constant(value=0)]):
            return origin(subject, counts)
    is_test = operation in ("greater", "gt", "ne") and len(arguments) == 2 and integer(arguments[1]) == 0
    return origin(subject, arguments[0]) if is_test or operation == "bool" else node


def rank_of(subject: Subject, node: ast.expr) -> int | None:
    """Return the number of dimensions, where the text shows it."""
    operation, arguments = operation_of(subject, origin(subject, node))
    if operation in ("permute", "view", "reshape") and all(map(subject.traits.is_static, arguments[1:])):
        return len(arguments) - 1 if len(arguments) > 2 else None
    return rank_of(subject, arguments[0]) if operation in ("bool", "contiguous", "long") else None
