from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.liveness import assigned_names, in_scope, read_names
from rewriter.analysis.program import names_overlap
from rewriter.analysis.signatures import name_patterns
from rewriter.analysis.state import absence_test, modules_of
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.code import InsertBefore, Moved, Replace, call, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import assignments_of
from rewriter.transforms.state.attributes import other_functions

_PLACES = (ast.Name, ast.Attribute, ast.Subscript, ast.Starred, ast.List, ast.Tuple)
_FILL = 'if not hasattr(self, "steps"):\n    self.steps = torch.arange({})\nx = x + self.steps\nreturn x'


@rule(
    Stage.HOIST,
    (),
    needs_torch=(2, 10),
    fixes=[
        Example(_FILL.format("4")),
        Example(
            "steps: torch.Tensor = self.steps\nif steps is None:\n    steps = self.steps = torch.arange(4)\n"
            "x = x + steps\nreturn x",
            "self.steps = None",
        ),
    ],
    leaves=[Example(_FILL.format("x.shape[1]"))],
)
def constant_cache(subject: Subject) -> Outcomes:
    """A compiled call does not keep a small constant that `forward` caches, which spares a recompile.

    This takes a helper, so it is left out where the target is one of torch's own tracers.
    """
    if subject.options.is_torch_only:
        return
    for branch in subject.find(ast.If):
        block = subject.draft.block_of(branch)
        if (found := _lookup(subject, block, branch)) is None or branch.orelse:
            continue
        first, owner, name = found
        span = [statement for statement in block[block.index(first) :] if not isinstance(statement, ast.Return)]
        inside = {node for statement in span for node in ast.walk(statement)}
        if any(subject.helper(node) == "undo_caching" or isinstance(node, ast.Return) for node in inside):
            continue
        if not isinstance(name, str) and set(read_names([name])) & set(assigned_names(span)):
            continue
        if _is_constant(subject, branch.body) and _is_private(subject, owner, name, inside):
            held, key = subject.fresh("held"), literal(name) if isinstance(name, str) else name
            look = statements("{held} = getattr({owner}, {key}, {rt}.UNBOUND)", held=held, owner=owner, key=key)
            last = Replace(span[-1], [Moved(span[-1:], {}), call("{rt}.undo_caching", owner, key, held)])
            reason = "A compiled model is compiled again once this is stored."
            yield Edit(branch, reason, [InsertBefore(first, look), last])
            return


def _lookup(subject: Subject, block: list[ast.stmt], branch: ast.If) -> tuple[ast.stmt, ast.expr, Any] | None:
    """Return the statement that asks for the attribute, its owner, and its name as a string or an expression."""
    if (test := absence_test(branch.test)) is not None:
        owner, name, when_unset = test
        return (branch, owner, name) if when_unset and branch is not block[-1] else None
    if branch is block[0]:
        return None
    first = block[block.index(branch) - 1]
    match assignments_of(first), branch.test:
        case [(ast.Name(held), value)], ast.Compare(tested, [ast.Is()], [ast.Constant(None)]) if is_name(tested, held):
            pass
        case _:
            return None
    match value:
        case ast.Attribute(owner, name):
            return first, owner, name
        case ast.Call(_, [owner, key, ast.Constant(None)]) if subject.facts.external(value.func) == "builtins.getattr":
            return first, owner, key
    return None


def _is_constant(subject: Subject, fill: list[ast.stmt]) -> bool:
    """Return whether settings alone go into the code, so that every call would compute the same."""
    effects = subject.effects(fill)
    reads = [node for node in in_scope(fill) if isinstance(node, _PLACES) and isinstance(node.ctx, ast.Load)]
    varies = any(subject.value(node).holds(DATA | Kind.SHAPE | Kind.INPUT) for node in reads)
    return not (varies or effects.draws or effects.obstacles or effects.called_stores or len(effects.stores) > 1)


def _is_private(subject: Subject, owner: ast.expr, name: str | ast.expr, inside: set[ast.AST]) -> bool:
    """Return whether the attribute is written, and no code but `inside` reads or writes it.

    Its name may have a computed prefix, as in `f"{kind}_table"`.
    """
    asked = [name] if isinstance(name, str) else name_patterns(name, subject.value(name))
    suffix = asked[0].lstrip("*")
    if len(asked) != 1 or not suffix or "*" in suffix:
        return False
    modules = modules_of(subject.facts, owner)
    written = [store.name for store in subject.facts.stores.values() if store.node in inside]
    patterns = [pattern for pattern in written if pattern.lstrip("*") == suffix]
    for facts in (subject.facts, *other_functions(subject)):
        uses = [(node, used, of) for (node, used), of in facts.loads.items()]
        uses += [(store.node, store.name, store.owner) for store in facts.stores.values()]
        for node, used, of in uses:
            is_same = used.lstrip("*") == suffix and any(names_overlap(used, pattern) for pattern in patterns)
            if is_same and node not in inside and modules_of(facts, of) & modules:
                return False
    return bool(modules and patterns)
