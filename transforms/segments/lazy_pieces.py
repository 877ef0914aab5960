from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.values import ARRAYS
from rewriter.engine.code import Moved, Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.sizes.origins import integer, operation_of, reads_of
from rewriter.transforms.traced_forms import if_chain, is_fallback

REASON = "A list of the pieces pins an export to their number."
NOTE = "An export takes any number of pieces if they are only concatenated. If it returns them, their number is fixed."
_ROWS = "def rows(x):\n    features = torch.relu(x)[:, None]\n    return list(features)"


@rule(
    Stage.GUARD,
    EXPORTERS,
    fixes=[Example("return torch.cat(rows(x))", outside=_ROWS, target="export")],
    leaves=[Example("return sum(list(torch.relu(x)))", target="export")],
)
def lazy_pieces(subject: Subject) -> Outcomes:
    """Delay splitting a tensor into a returned list of pieces, such as one for each image, until a piece is used.

    `list(tensor)` and `split(lengths.tolist())` fix the number of pieces in an export, though the caller often only
    concatenates them again. A patch leaves this out unless it is asked for all edits.
    """
    if subject.options.is_minimal:
        return
    for node in subject.find(ast.Call):
        operation, arguments = operation_of(subject, node)
        if subject.facts.external(node.func) == "builtins.list" and arguments and _is_tensor(subject, arguments[0]):
            if _is_handed_on(subject, node):
                yield Edit(node, REASON, [Replace(node, call("{rt}.lazy_list", arguments[0]))], NOTE, blocks=())
        elif operation == "tolist" and not is_fallback(subject, node):
            if change := _lazy_splits(subject, node, arguments[0]):
                yield Edit(node, REASON, [change], NOTE, blocks=())


def _is_tensor(subject: Subject, node: ast.expr) -> bool:
    value = subject.value(node)
    return value.fed and value.may_be(ARRAYS) and not value.parts()


def _is_handed_on(subject: Subject, node: ast.expr) -> bool:
    """Return whether the function does nothing with the value but return it, or put it on the result of a call."""
    match subject.parent(node):
        case ast.Return():
            return True
        case ast.ListComp() as items:
            return items.elt is node and _is_handed_on(subject, items)
        case ast.Assign([ast.Attribute(ast.Name() as owner)]):
            is_made_here = all(isinstance(source, ast.Call) for source in subject.traits.definitions(owner))
            return is_made_here and not any(getattr(r, "is_module", False) for r in subject.value(owner).references)
        case ast.Assign([ast.Name(name)]):
            own = [use for use in reads_of(subject, name) if node in subject.traits.definitions(use)]
            return bool(own) and all(_is_handed_on(subject, use) for use in own)
    return False


def _lazy_splits(subject: Subject, listing: ast.Call, lengths: ast.expr) -> Replace | None:
    """Return the change for a `tolist()` that only gives the sizes for `split`."""
    first, changes = subject.statement_of(listing), dict[ast.AST, Any]({listing: lengths})
    uses: list[ast.expr] = [listing]
    if isinstance(first, ast.Assign) and first.value is listing and isinstance(first.targets[0], ast.Name):
        uses = [name for name in reads_of(subject, first.targets[0].id) if listing in subject.traits.definitions(name)]
    block = subject.draft.block_of(first)
    for use in uses:
        split = subject.parent(use)
        operation, arguments = operation_of(subject, split)
        if operation != "split" or arguments[1:2] != [use] or [*map(integer, arguments[2:])] not in ([], [0]):
            return None
        if subject.statement_of(use) not in block or not _is_handed_on(subject, split):
            return None
        changes[split] = call("{rt}.lazy_split", arguments[0], changes.pop(use, use))
    if not uses:
        return None
    span = block[block.index(first) : block.index(subject.statement_of(uses[-1])) + 1]
    arms = [(expression("torch.compiler.is_exporting()"), Moved(span, changes, False)), (None, Moved(span, {}, False))]
    return Replace(span, if_chain(arms))
