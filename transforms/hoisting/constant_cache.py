from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import assigned_names, in_scope, read_names
from rewriter.analysis.program import names_overlap
from rewriter.analysis.state import absence_test, modules_of
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import InsertBefore, Moved, Replace, call, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_FILL = 'if not hasattr(self, "steps"):\n    self.steps = torch.arange({})\nx = x + self.steps\nreturn x'


@rule(
    Stage.HOIST,
    (),
    needs_torch=(2, 10),
    fixes=[Example(_FILL.format("4"))],
    leaves=[Example(_FILL.format("x.shape[1]"))],
)
def constant_cache(subject: Subject) -> Outcomes:
    """A small constant that the first call stores is not stored by a compiled call, which would then compile again.

    This takes a helper, so it is left out where the target is one of torch's own tracers.
    """
    for branch in () if subject.options.is_torch_only else subject.find(ast.If):
        block = subject.draft.block_of(branch)
        if (found := _lookup(subject, block, branch)) is None or branch.orelse:
            continue
        first, owner, name = found
        span = [statement for statement in block[block.index(first) :] if not isinstance(statement, ast.Return)]
        inside = {node for statement in span for node in ast.walk(statement)}
        if any(subject.helper(node) == "undo_caching" or isinstance(node, ast.Return) for node in inside):
            continue
        if _is_constant(subject, branch.body) and _is_private(subject, owner, name, inside):
            if not set(read_names([name] if isinstance(name, ast.AST) else [])) & set(assigned_names(span)):
                held, key = subject.fresh("held"), literal(name) if isinstance(name, str) else name
                look = statements("{held} = getattr({owner}, {key}, {rt}.UNBOUND)", held=held, owner=owner, key=key)
                last = Replace(span[-1], [Moved(span[-1:], {}), call("{rt}.undo_caching", owner, key, held)])
                reason = "A compiled model is compiled again once this is stored."
                yield Edit(branch, reason, [InsertBefore(first, look), last])
                return


def _lookup(subject: Subject, block: list[ast.stmt], branch: ast.If) -> tuple[ast.stmt, ast.expr, Any] | None:
    """The statement that asks for the attribute, its owner, and its name as a string or an expression."""
    if (test := absence_test(branch.test)) is not None:
        return (branch, test[0], test[1]) if test[2] and branch is not block[-1] else None
    match block[block.index(branch) - 1], branch.test:
        case (
            ast.Assign([ast.Name(held)], ast.Call(ast.Name("getattr"), [owner, name, ast.Constant(None)])) as first,
            ast.Compare(ast.Name(tested), [ast.Is()], [ast.Constant(None)]),
        ) if held == tested and branch is not block[0]:
            return first, owner, name
    return None


def _is_constant(subject: Subject, fill: list[ast.stmt]) -> bool:
    """Whether settings alone go into it, so that every call would compute the same."""
    effects = subject.effects(fill)
    reads = [n for n in in_scope(fill) if isinstance(getattr(n, "ctx", None), ast.Load)]
    varies = any(subject.value(node).holds(DATA | Kind.SHAPE | Kind.INPUT) for node in reads)
    return not (varies or effects.draws or effects.obstacles or effects.called_stores or len(effects.stores) > 1)


def _is_private(subject: Subject, owner: ast.expr, name: Any, inside: set[ast.AST]) -> bool:
    """Whether the attribute is written, and no code but `inside` reads or writes it."""
    modules, own = modules_of(subject.facts, owner), subject.unit.facts
    written = [store.name for store in subject.facts.stores.values() if store.node in inside]
    spelled = name if isinstance(name, str) else ast.unparse(name).rstrip("'").rpartition("}")[2].lstrip("'")
    patterns = [pattern for pattern in written if pattern.lstrip("*") == spelled]
    for facts in (subject.facts, *(facts for _, facts in subject.program.analysed() if facts is not own)):
        uses = [(node, used, of) for (node, used), of in facts.loads.items()]
        uses += [(store.node, store.name, store.owner) for store in facts.stores.values()]
        for node, used, of in uses:
            is_same = any(used.lstrip("*") == spelled and names_overlap(used, pattern) for pattern in patterns)
            if is_same and node not in inside and modules_of(facts, of) & modules:
                return False
    return bool(modules and patterns)
