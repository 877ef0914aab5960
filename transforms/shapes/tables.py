"""Finds the branches that rebuild a table for a longer input, and checks that the table is only a cache."""

from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.program import Program
from rewriter.analysis.state import modules_of
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.transforms.shapes.both_sides import Branch
from rewriter.transforms.shapes.sizes import Sizes, bounds_of

_SHAPED_BY = contracts.FILLERS - {"repeat"} | contracts.words("eye view reshape")
_WHOLE = contracts.FULL_REDUCTIONS | contracts.words("flip roll softmax")


def grows_table(branch: Branch) -> bool:
    """Return whether a side sets tensors on the module, because a length has outgrown them."""
    sizes, test = branch.sizes, branch.node.test
    if not sizes.sources(test) or isinstance(branch.node, ast.IfExp):
        return False
    tables = [store.value for _, store in branch.stores if store.value.may_be(ARRAYS)]
    return bool(tables) and not any(table.is_fed() for table in tables) and _asks_about(sizes, test, branch.names)


def _asks_about(sizes: Sizes, test: ast.expr, names: list[str]) -> bool:
    """Return whether `test` reads one of the attributes, itself or through a local variable."""
    nodes = [inner for node in (test, *sizes.behind(test)) for inner in ast.walk(node)]
    nodes += [value for node in nodes for value in sizes.assigned_to(node)]
    return any(attribute_of(node) in names for node in nodes)


def why_state(program: Program, branch: Branch) -> str:
    """Say what makes the results depend on which lengths came before. The answer is empty for a cache."""
    if branch.effects.draws:
        return "draws random numbers"
    compared = [n.ops[0] for n in branch.sizes.behind(branch.node.test) if isinstance(n, ast.Compare)]
    if all(isinstance(op, (ast.Eq, ast.NotEq)) for op in compared):
        return ""  # It is rebuilt for every other length.
    for sizes, nodes in branch.code():
        for node in nodes:
            if _depends_on_length(sizes, branch, node):
                return f"may depend on the length that it was built for, through `{ast.unparse(node)[:60]}`"
    return why_capacity_shows(program, branch)


def why_capacity_shows(program: Program, branch: Branch) -> str:
    """Say how code outside the branch sees the number of rows in a table. The answer is empty if it does not."""
    built, modules = {node for node in branch.all_nodes if not isinstance(node, ast.Subscript)}, branch.modules
    for _, facts in program.analysed():
        reads = [n for (n, name), o in facts.loads.items() if name in branch.names and modules_of(facts, o) & modules]
        if not reads:
            continue
        for node in facts.excluded:
            if node not in built and _sees_capacity(Sizes(facts), node, reads):
                return f"is read up to its end, in `{ast.unparse(node)[:60]}`"
    return ""


def _is_length(sizes: Sizes, branch: Branch, node: ast.AST) -> bool:
    if any(attribute_of(inner) in branch.names for inner in sizes.behind(node)):
        return True
    measured = [tensor for inner in sizes.behind(node) if (tensor := sizes.measured(inner)) is not None]
    is_built = any(not isinstance(tensor, ast.Attribute) and not sizes.facts.value(tensor).fed for tensor in measured)
    return is_built or bool(sizes.sources(node))


def _depends_on_length(sizes: Sizes, branch: Branch, node: ast.AST) -> bool:
    """Return whether `node` may give rows whose values depend on how many rows the table has."""
    facts = sizes.facts
    if isinstance(node, (ast.If, ast.IfExp)):
        # The analysis knows the result of a choice between sizes for a size, and follows where it goes.
        return _is_length(sizes, branch, node.test) and not (isinstance(node, ast.IfExp) and sizes.is_size(node))
    if isinstance(node, (ast.BinOp, ast.Compare, ast.AugAssign)):
        sides = list(ast.iter_child_nodes(node))
        has_tensor = any(facts.value(side).may_be(ARRAYS) for side in sides)
        return has_tensor and any(_is_length(sizes, branch, side) for side in sides)
    if not isinstance(node, ast.Call) or not (operation := sizes.operation(node)):
        return False
    site = facts.calls[node]
    if not (site.name.startswith("torch.") or (not site.name and site.receiver and site.receiver.may_be(ARRAYS))):
        return False
    lengths = [a for a in (*node.args, *(k.value for k in node.keywords)) if _is_length(sizes, branch, a)]
    if operation == "arange":
        counts_up = len(node.args) < 3 or isinstance(node.args[2], ast.Constant) or not lengths
        starts = node.args[:1] if len(node.args) > 1 else []
        return not counts_up or any(a in lengths and not _is_old_end(branch, a) for a in starts)
    if operation in ("full", "new_full"):
        return any(length is not node.args[0] for length in lengths)
    return operation.rstrip("_") not in contracts.ROW_BY_ROW or (bool(lengths) and operation not in _SHAPED_BY)


def _is_old_end(branch: Branch, node: ast.expr) -> bool:
    """Return whether `node` may be the old table's length, after which new rows are joined on."""
    return not isinstance(node, (ast.BinOp, ast.UnaryOp)) and any(
        other.operation(call) in contracts.JOINERS for other, nodes in branch.code() for call in nodes
    )


def _sees_capacity(sizes: Sizes, node: ast.AST, reads: list[ast.AST]) -> bool:
    """Return whether the result of `node` depends on how many rows the table in `reads` has."""

    def is_table(inner: ast.AST) -> bool:
        return inner in reads or any(value in reads for value in sizes.assigned_to(inner))

    def is_capacity(inner: ast.AST) -> bool:
        return any(n in reads or is_table(sizes.measured(n) or n) for n in sizes.behind(inner))

    if isinstance(node, ast.Subscript) and is_table(node.value):
        return any(isinstance(end, ast.UnaryOp) or is_capacity(end) for end in bounds_of(node))
    if isinstance(node, ast.BinOp) and sizes.facts.value(node).may_be(Kind.TENSOR):
        return is_capacity(node.left) or is_capacity(node.right)
    if isinstance(node, ast.Call) and sizes.operation(node) in _WHOLE:
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else node
        return any(is_table(n) and sizes.facts.value(n).may_be(ARRAYS) for n in (receiver, *node.args[:1]))
    return False
