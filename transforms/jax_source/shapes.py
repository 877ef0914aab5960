"""What the text shows of an expression's shape, and whether it is safe to compute needlessly."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, NUMBERS, Kind
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import items_of
from rewriter.jax_source.subject import JaxSubject

Shape = frozenset[str]
"""The expressions whose shapes, broadcast together, give a shape. Empty for a scalar."""
SCALAR: Shape = frozenset()
_JOINS = ("concatenate", "stack")


def _operands(subject: JaxSubject, node: ast.AST) -> tuple[str, list[ast.expr]]:
    """Return the operation and the arguments of `jnp.f(x, y)` or `x.f(y)`."""
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    if site is None or not (site.name.startswith(contracts.ARRAY_PREFIXES) or site.receiver and not site.name):
        return "", []
    if not site.name and site.receiver.references:
        return "", []
    own = [] if site.name else [site.node.func.value]
    return site.operation, [*own, *site.node.args, *(keyword.value for keyword in site.node.keywords)]


def shape_of(subject: JaxSubject, node: ast.expr, scalars: Shape = SCALAR) -> Shape:
    """Return what the text shows of the shape of `node`. `scalars` are the variables known to be one number."""
    if subject.value(node).only(NUMBERS | Kind.HOST) or isinstance(node, ast.Constant):
        return SCALAR
    operation, parts = _operands(subject, node)
    if operation in contracts.SCALAR_RESULTS or (operation in contracts.REDUCTIONS and len(parts) == 1):
        return SCALAR
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)) and not is_product:
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    elif operation not in contracts.ELEMENTWISE:
        is_scalar = isinstance(node, ast.Name) and (node.id in scalars or _was_set_to_scalar(subject, node))
        return SCALAR if is_scalar else frozenset([ast.unparse(node)])
    return SCALAR.union(*(shape_of(subject, part, scalars) for part in parts))


def _was_set_to_scalar(subject: JaxSubject, name: ast.Name) -> bool:
    statement = subject.statement_of(name)
    while True:
        block = subject.draft.block_of(statement)
        for earlier in block[: block.index(statement)][::-1]:
            if name.id in assigned_names([earlier]):
                is_plain = isinstance(earlier, ast.Assign) and all(isinstance(t, ast.Name) for t in earlier.targets)
                return is_plain and shape_of(subject, earlier.value) == SCALAR  # type: ignore[attr-defined]
        if not isinstance(statement := subject.parent(statement), ast.If):
            return False


def has_axes(subject: JaxSubject, shape: Shape, test: ast.expr) -> bool:
    """Return whether `test` reduces or indexes one of the arrays in `shape`, which is then hardly a scalar."""
    calls = [_operands(subject, node) for node in ast.walk(test)]
    reduced = [parts[0] for operation, parts in calls if operation in contracts.REDUCTIONS and parts]
    indexed = [node.value for node in ast.walk(test) if isinstance(node, ast.Subscript)]
    return any(shape & shape_of(subject, node) for node in (*reduced, *indexed))


def shapes_differ(subject: JaxSubject, first: ast.expr, second: ast.expr) -> bool:
    """Return whether one is a reduction, a part or an extension of something that is shaped like the other."""
    match _literal_size(subject, first), _literal_size(subject, second):
        case (source, sizes), (other_source, other_sizes) if source == other_source:
            return sizes != other_sizes
    return any(_is_reshaped(subject, a, shape_of(subject, b)) for a, b in ((first, second), (second, first)))


def _literal_size(subject: JaxSubject, node: ast.expr) -> tuple[str, tuple[int, ...]] | None:
    """Return the array that `x[:2]` is cut from, or none for `jnp.zeros((2, 3))`, and the sizes as written."""
    operation, parts = _operands(subject, node)
    match node:
        case ast.Subscript(slice=ast.Slice(lower=None, upper=ast.Constant(value=int(size)), step=None)):
            return ast.unparse(node.value), (size,)
        case ast.Call() if operation in contracts.FILLED and parts:
            items = items_of(parts[0])
            sizes = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, int)]
            return ("", tuple(sizes)) if len(sizes) == len(items) else None
    return None


def _is_reshaped(subject: JaxSubject, node: ast.expr, shape: Shape) -> bool:
    operation, parts = _operands(subject, node)
    if isinstance(node, ast.BinOp) and shape_of(subject, node.right) == SCALAR:
        return _is_reshaped(subject, node.left, shape)
    if isinstance(node, ast.Subscript) and subject.value(node.value).only(ARRAYS):
        indices = items_of(node.slice)
        cuts = [i.lower or i.upper if isinstance(i, ast.Slice) else isinstance(i, ast.Constant) for i in indices]
        sources = [node.value] if any(cuts) else []
    elif operation in _JOINS and parts and len(items_of(parts[0])) > 1:
        sources = items_of(parts[0])
    else:
        sources = parts[:1] if operation in (*contracts.REDUCTIONS, "expand_dims") else []
    return bool(shape) and any(shape_of(subject, source) == shape for source in sources)


def may_run_anyway(subject: JaxSubject, node: ast.expr) -> bool:
    """Return whether `node` is cheap, and gives a zero gradient where its result is not used, whatever the values."""
    if isinstance(node, (ast.Name, ast.Constant, ast.Attribute)):
        return subject.value(node).only(ARRAYS | NUMBERS | Kind.HOST) and not subject.value(node).names()
    if isinstance(node, ast.BinOp):
        is_number = [subject.value(side).only(NUMBERS) for side in (node.left, node.right)]
        is_linear = (
            isinstance(node.op, (ast.Add, ast.Sub))
            or (isinstance(node.op, ast.Mult) and any(is_number))
            or (isinstance(node.op, ast.Div) and isinstance(node.right, ast.Constant) and bool(node.right.value))
        )
        return is_linear and may_run_anyway(subject, node.left) and may_run_anyway(subject, node.right)
    if isinstance(node, ast.UnaryOp):
        return not isinstance(node.op, ast.Not) and may_run_anyway(subject, node.operand)
    operation, parts = _operands(subject, node)
    return operation in (*contracts.HARMLESS, "sum", "mean") and all(may_run_anyway(subject, part) for part in parts)
