from __future__ import annotations

import ast

from rewriter.analysis.values import ARRAYS, Mark
from rewriter.engine.code import Change, Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.origins import integer, operation_of

_GROWN = "ends = [0]\nfor row in x:\n    ends.extend(((row > 0).nonzero()[:, 0] + ends[-1]).tolist())\n"


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("data-extend",),
    fixes=[Example(_GROWN + "return x * torch.tensor(ends, dtype=torch.int32).sum()")],
    leaves=[Example(_GROWN + "return x * len(ends)")],
)
def grown_list(subject: Subject) -> Outcomes:
    """Build a list of integers as a tensor, if it is extended with `.tolist()` and ends in `torch.tensor`.

    `torch.cat` takes pieces of unbacked length, which a list cannot.
    """
    if not subject.is_torch_only:
        return
    for node in subject.find(ast.Assign, ast.AnnAssign):
        match node:
            case ast.Assign([ast.Name(name)], ast.List(items)) | ast.AnnAssign(ast.Name(name), _, ast.List(items)):
                if items and None not in map(integer, items) and (changes := _as_tensor(subject, name, node.value)):
                    start = statements('{name} = torch.tensor({items}, device="cpu")', name=name, items=node.value)
                    yield Edit(node, "Tensor values decide the length of this list.", [Replace(node, start), *changes])


def _as_tensor(subject: Subject, name: str, start: ast.expr | None) -> list[Change]:
    """Return the changes to all uses of the list, or none if a tensor cannot serve one of them."""
    names = [node for node in subject.draft.parents if isinstance(node, ast.Name) and node.id == name]
    reads = [n for n in names if isinstance(n.ctx, ast.Load) or isinstance(subject.parent(n), ast.AugAssign)]
    uses = [use for use in reads if start in subject.traits.definitions(use)]
    items: dict[ast.AST, object] = {}
    extensions, ends = list[ast.Call](), list[ast.Call]()
    for use in uses:
        parent = subject.parent(use)
        if subject.traits.definitions(use) != [start]:
            return []
        if isinstance(parent, ast.Subscript) and integer(parent.slice) in (0, -1) and isinstance(parent.ctx, ast.Load):
            items[parent] = expression("{item}.item()", item=parent)
        elif isinstance(parent, ast.Attribute) and parent.attr == "extend":
            extensions.append(subject.parent(parent))
        elif isinstance(parent, ast.Call) and subject.facts.external(parent.func) == "torch.tensor":
            ends.append(parent)
        else:
            return []
    pieces = [piece for call in extensions if (piece := _extended_by(subject, call)) is not None]
    if len(ends) != 1 or len(pieces) < len(extensions):
        return []
    category = subject.traits.category
    are_integers = category(ends[0]) == "int" or all(category(piece) == "int" for piece in pieces)
    if not are_integers or not any(Mark.UNEVEN in subject.value(call.args[0]).marks for call in extensions):
        return []
    changes: list[Change] = [Replace(ends[0].func, expression("torch.as_tensor"))]
    for call, piece in zip(extensions, pieces, strict=True):
        inside = {item: items.pop(item) for item in ast.walk(call) if item in items}
        joined = statements("{name} = torch.cat([{name}, {piece}.cpu()])", name=name, piece=Moved(piece, inside))
        changes.append(Replace(subject.parent(call), joined))
    return [*changes, *(Replace(item, code) for item, code in items.items())]


def _extended_by(subject: Subject, call: ast.AST) -> ast.expr | None:
    """Return the tensor in the statement `items.extend(tensor.tolist())`."""
    if not isinstance(call, ast.Call) or not isinstance(subject.parent(call), ast.Expr) or len(call.args) != 1:
        return None
    operation, arguments = operation_of(subject, call.args[0])
    is_own = subject.scope_of(call) is subject.node
    return arguments[0] if operation == "tolist" and is_own and subject.value(arguments[0]).only(ARRAYS) else None
