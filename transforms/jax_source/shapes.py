"""What the text shows of an expression's shape, and whether it is safe to compute needlessly."""

from __future__ import annotations

import ast

from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, NUMBERS, Kind
from rewriter.jax_source import contracts
from rewriter.jax_source.subject import JaxSubject

Form = frozenset[str]
"""The expressions whose shapes, broadcast together, give a shape. Empty for a scalar."""
SCALAR: Form = frozenset()
_JOINS = ("concatenate", "stack")


def _operands(subject: JaxSubject, node: ast.AST) -> tuple[str, list[ast.expr]]:
    """The operation and the arguments of `jnp.f(x, y)` or `x.f(y)`."""
    site = subject.facts.calls.get(node)  # type: ignore[call-overload]
    if site is None or not (site.name.startswith(contracts.ARRAY_PREFIXES) or site.receiver and not site.name):
        return "", []
    if not site.name and site.receiver.references:
        return "", []
    own = [] if site.name else [site.node.func.value]
    return site.operation, [*own, *site.node.args, *(keyword.value for keyword in site.node.keywords)]


def form_of(subject: JaxSubject, node: ast.expr, scalars: Form = SCALAR) -> Form:
    """`scalars` are the variables that are known to be one number."""
    if subject.value(node).only(NUMBERS | Kind.HOST) or isinstance(node, ast.Constant):
        return SCALAR
    operation, parts = _operands(subject, node)
    if operation in contracts.SCALAR_RESULTS or (operation in contracts.REDUCTIONS and len(parts) == 1):
        return SCALAR
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)) and not isinstance(getattr(node, "op", 0), ast.MatMult):
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    elif operation not in contracts.ELEMENTWISE:
        is_scalar = isinstance(node, ast.Name) and (node.id in scalars or _was_set_to_scalar(subject, node))
        return SCALAR if is_scalar else frozenset([ast.unparse(node)])
    return SCALAR.union(*(form_of(subject, part, scalars) for part in parts))


def _was_set_to_scalar(subject: JaxSubject, name: ast.Name) -> bool:
    statement = subject.statement_of(name)
    while True:
        block = subject.draft.block_of(statement)
        for earlier in block[: block.index(statement)][::-1]:
            if name.id in assigned_names([earlier]):
                is_plain = isinstance(earlier, ast.Assign) and all(isinstance(t, ast.Name) for t in earlier.targets)
                return is_plain and form_of(subject, earlier.value) == SCALAR  # type: ignore[attr-defined]
        if not isinstance(statement := subject.parent(statement), ast.If):
            return False


def has_axes(subject: JaxSubject, form: Form, test: ast.expr) -> bool:
    """Whether `test` reduces or indexes one of the arrays in `form`, which is then hardly a scalar."""
    reduced = [
        parts[0]
        for node in ast.walk(test)
        for op, parts in [_operands(subject, node)]
        if op in contracts.REDUCTIONS and parts
    ]  # type: ignore[arg-type]
    indexed = [node.value for node in ast.walk(test) if isinstance(node, ast.Subscript)]
    return any(form & form_of(subject, node) for node in (*reduced, *indexed))


def shapes_differ(subject: JaxSubject, first: ast.expr, second: ast.expr) -> bool:
    """Whether one is a reduction, a part or an extension of something that is shaped like the other."""
    sizes = [_literal_size(subject, node) for node in (first, second)]
    if sizes[0] and sizes[1] and sizes[0][0] == sizes[1][0]:
        return sizes[0][1] != sizes[1][1]
    return any(_is_reshaped(subject, a, form_of(subject, b)) for a, b in ((first, second), (second, first)))


def _literal_size(subject: JaxSubject, node: ast.expr) -> tuple[str, tuple[int, ...]] | None:
    """For `jnp.zeros((2, 3))` or `x[:2]`: the array that it is cut from, if any, and the sizes as they are written."""
    operation, parts = _operands(subject, node)
    match node:
        case ast.Subscript(slice=ast.Slice(lower=None, upper=ast.Constant(value=int(size)), step=None)):
            return ast.unparse(node.value), (size,)
        case ast.Call() if operation in contracts.FILLED and parts:
            sizes = [getattr(size, "value", None) for size in getattr(parts[0], "elts", parts[:1])]
            return ("", tuple(sizes)) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[arg-type]
    return None


def _is_reshaped(subject: JaxSubject, node: ast.expr, form: Form) -> bool:
    operation, parts = _operands(subject, node)
    if isinstance(node, ast.BinOp) and form_of(subject, node.right) == SCALAR:
        return _is_reshaped(subject, node.left, form)
    if isinstance(node, ast.Subscript) and subject.value(node.value).only(ARRAYS):
        indices = getattr(node.slice, "elts", [node.slice])
        cuts = [i.lower or i.upper if isinstance(i, ast.Slice) else isinstance(i, ast.Constant) for i in indices]
        sources = [node.value] if any(cuts) else []
    elif operation in _JOINS and parts and len(getattr(parts[0], "elts", ())) > 1:
        sources = parts[0].elts  # type: ignore[attr-defined]
    else:
        sources = parts[:1] if operation in (*contracts.REDUCTIONS, "expand_dims") else []
    return bool(form) and any(form_of(subject, source) == form for source in sources)


def is_gentle(subject: JaxSubject, node: ast.expr) -> bool:
    """Whether `node` is cheap, and gives a zero gradient where its result is not used, whatever the values are."""
    if isinstance(node, (ast.Name, ast.Constant, ast.Attribute)):
        return subject.value(node).only(ARRAYS | NUMBERS | Kind.HOST) and not subject.value(node).names()
    if isinstance(node, ast.BinOp):
        is_number = [subject.value(side).only(NUMBERS) for side in (node.left, node.right)]
        is_linear = (
            isinstance(node.op, (ast.Add, ast.Sub))
            or (isinstance(node.op, ast.Mult) and any(is_number))
            or (isinstance(node.op, ast.Div) and isinstance(node.right, ast.Constant) and bool(node.right.value))
        )
        return is_linear and is_gentle(subject, node.left) and is_gentle(subject, node.right)
    if isinstance(node, ast.UnaryOp):
        return not isinstance(node.op, ast.Not) and is_gentle(subject, node.operand)
    operation, parts = _operands(subject, node)
    return operation in (*contracts.GENTLE, "sum", "mean") and all(is_gentle(subject, part) for part in parts)
