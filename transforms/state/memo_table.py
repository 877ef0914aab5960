from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from rewriter.analysis.attribute_uses import uses_of
from rewriter.analysis.contracts import MEMOIZED, MEMOIZED_METHOD, MEMOIZERS
from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import read_names
from rewriter.analysis.program import Unit
from rewriter.analysis.state import HAS_EXPORTED_FORM, is_lasting, modules_of
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind
from rewriter.engine.code import Change, Replace, Template, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import EXPORTERS
from rewriter.transforms.state.attributes import other_functions

REASON = "Results are remembered under a key that a tracer does not know."
NOTE = "A traced model computes the result in each call, and remembers nothing."
_ROWS = "rows = int(x.argmax()) + 1\n"
_INIT = "self.tables = {}"
_CACHED = "import functools\n\n\n@functools.lru_cache\ndef ramp(rows):\n    return torch.arange(rows).float()"


@rule(
    Stage.GUARD,
    needs_torch=(2, 10),
    fixes=[
        Example(
            _ROWS + "if rows not in self.tables:\n    self.tables[rows] = torch.arange(rows).float()\n"
            "return x * self.tables[rows].sum()",
            _INIT,
        ),
        Example(
            _ROWS + "table = self.tables.get(rows)\nif table is None:\n    table = torch.arange(rows).float()\n"
            "    self.tables[rows] = table\nreturn x * table.sum()",
            _INIT,
        ),
        Example(_ROWS + "return x * ramp(rows).sum()", outside=_CACHED),
    ],
    leaves=[
        Example(_ROWS + "if rows not in self.tables:\n    self.tables[rows] = x\nreturn self.tables[rows]", _INIT),
        Example("return x * ramp(3).sum()", outside=_CACHED),
    ],
)
def memo_table(subject: Subject) -> Outcomes:
    """A tensor that is cached under a length or a tensor's value is computed afresh while tracing.

    That covers a dictionary and `functools.lru_cache`, where the key alone decides the result. Eager mode keeps both.
    """
    for store in subject.find(ast.Assign):
        match store:
            case ast.Assign([ast.Subscript(table, key)]) if _is_traced_key(subject, key):
                if is_lasting(subject.facts, table) and (changes := _bypassed(subject, store, table, key)):
                    subject.program.memo.setdefault(HAS_EXPORTED_FORM, set()).add(subject.place(store))
                    yield Edit(store, REASON, changes, NOTE, blocks=_blocks(subject, key))
    for node in subject.find(ast.Call):
        keys = [key for key in (*node.args, *(word.value for word in node.keywords)) if _is_traced_key(subject, key)]
        if keys and (plain := _unwrapped(subject, node)) is not None:
            code = expression("{plain} if {tracing} else {own}", plain=plain, tracing=subject.tracing, own=node.func)
            yield Edit(node, REASON, [Replace(node.func, code)], NOTE, blocks=_blocks(subject, keys[0]))


def _unwrapped(subject: Subject, node: ast.Call) -> Template | None:
    """Return the function without its cache, for a call through `lru_cache`."""
    called, name = list(callee_units(subject.program, subject.facts, node)), subject.facts.external(node.func)
    function, unit = called[0] if len(called) == 1 else (None, None)
    is_read = unit is not None and _is_memoized(unit) and _is_pure(subject, [node])
    if not isinstance(node.func, (ast.Name, ast.Attribute)) or not (is_read or name in MEMOIZED):
        return None
    plain = expression("{function}.__wrapped__", function=node.func)
    if not (function.receiver if is_read and function else name == MEMOIZED_METHOD):
        return plain
    bound = "(lambda *args, **kwargs: {plain}({owner}, *args, **kwargs))"
    return expression(bound, plain=plain, owner=node.func.value) if isinstance(node.func, ast.Attribute) else None


def _is_traced_key(subject: Subject, key: ast.expr) -> bool:
    value = subject.value(key)
    return value.holds(Kind.HOST | Kind.SHAPE) and not value.holds(ARRAYS)


def _blocks(subject: Subject, key: ast.expr) -> tuple[str, ...] | None:
    """Return the tracers that the key stops. A size stops only an export in which it is dynamic."""
    return None if subject.value(key).holds(Kind.HOST) else EXPORTERS


def _is_memoized(unit: Unit) -> bool:
    source = unit.source
    names = [source.module.dotted(decorator) for decorator in source.node.decorator_list]
    return len(names) == 1 and names[0] in MEMOIZERS and source.node.name != "forward"


def _is_pure(subject: Subject, nodes: list[ast.AST]) -> bool:
    """Return whether the code gives the same tensor each time."""
    effects = subject.effects(nodes)
    return not (effects.draws or effects.stores or effects.called_stores or effects.obstacles)


def _bypassed(subject: Subject, store: ast.Assign, table: ast.expr, key: ast.expr) -> list[Change]:
    """Return the changes after which every look-up misses while tracing, or none if the table has another use."""
    uses: list[ast.AST] = [n for n in subject.find(ast.Name, ast.Attribute) if ast.unparse(n) == ast.unparse(table)]
    if not _is_private(subject, table, uses) or not _follows_from_key(subject, store, key):
        return []
    parts = {"tracing": subject.tracing, "entry": subject.fresh("entry")}
    changes: list[Change] = []
    needs_entry = asks = False
    for user in (subject.parent(use) for use in uses if use is not table):
        match user:
            case ast.Compare(asked, [ast.NotIn()]):
                template = "{tracing} or {code}"
            case ast.Compare(asked, [ast.In()]):
                template = "not {tracing} and {code}"
            case ast.Attribute(attr="get") if (
                isinstance(user := subject.parent(user), ast.Call) and len(user.args) == 1
            ):
                asked, template = user.args[0], "None if {tracing} else {code}"
            case ast.Subscript(_, asked, ast.Load()) if _is_hit(subject, user, uses):
                continue
            case ast.Subscript(_, asked, ast.Load()) if user.lineno > store.lineno:
                needs_entry, template = True, "{entry} if {tracing} else {code}"
            case _:
                return []
        if ast.unparse(asked).strip("()") != ast.unparse(key).strip("()"):
            return []
        asks = asks or not isinstance(user, ast.Subscript)
        changes.append(Replace(user, expression(template, code=user, **parts)))
    if not asks:
        return []
    keep = "if not {tracing}:\n    {target} = {value}"
    if needs_entry or not isinstance(store.value, ast.Name):
        keep = "{entry} = {value}\nif not {tracing}:\n    {target} = {entry}"
    return [*changes, Replace(store, statements(keep, target=store.targets[0], value=store.value, **parts))]


def _is_private(subject: Subject, table: ast.expr, uses: list[ast.AST]) -> bool:
    """Return whether no other function of the forward pass uses the table."""
    if isinstance(table, ast.Attribute):
        found = uses_of(subject.program, subject.unit, subject.facts, modules_of(subject.facts, table.value))
        return bool(found) and all(use.node in uses for use in found if use.name == table.attr)
    others = other_functions(subject)
    return isinstance(table, ast.Name) and not any(table.id in read_names(facts.function.body) for facts in others)


def _is_hit(subject: Subject, read: ast.AST, uses: list[ast.AST]) -> bool:
    """Return whether `read` runs only where the key was found, and so never while tracing."""
    for inner, outer in itertools.pairwise([read, *subject.ancestors(read)]):
        match outer:
            case ast.If(ast.Compare(_, [ast.In() | ast.NotIn() as op], [table])) if table in uses:
                return inner in (outer.body if isinstance(op, ast.In) else outer.orelse)
    return False


def _follows_from_key(subject: Subject, store: ast.Assign, key: ast.expr) -> bool:
    """Return whether the stored tensor is computed from the key and from settings."""
    named = {ast.unparse(part) for part in _sources(subject, key, set(), through=(ast.Tuple, ast.Name))}
    nodes = list(_sources(subject, store.value, named, through=(ast.AST,)))
    for node in (node for node in nodes if ast.unparse(node) not in named):
        value, user = subject.value(node), subject.parent(node)
        is_open = isinstance(node, ast.Name) and None in subject.traits.definitions(node) and not value.references
        if (is_open or isinstance(node, ast.Attribute)) and (value.is_fed() or value.holds(Kind.SHAPE)):
            if value.holds(DATA | UNSURE | Kind.SHAPE) and not isinstance(user, (ast.Call, ast.Attribute)):
                return False
            if is_open and attribute_of(user) not in ("device", "dtype"):
                return False
    return subject.value(store.value).holds(ARRAYS) and _is_pure(subject, nodes)


def _sources(subject: Subject, node: ast.AST, known: set[str], through: tuple[type, ...]) -> Iterator[ast.AST]:
    """Yield the expression, its parts, and what its variables were given. What is `known` is not looked into."""
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) in seen or not isinstance(node, (ast.expr, ast.keyword)):
            continue
        seen.add(node)
        if isinstance(node, ast.expr):
            yield node
        if isinstance(node, through) and ast.unparse(node) not in known:
            given = subject.traits.definitions(node) if isinstance(node, ast.Name) else ast.iter_child_nodes(node)
            pending += filter(None, given)
