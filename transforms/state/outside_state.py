from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.effects import callee_units, unit_effects
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program
from rewriter.analysis.references import Instance
from rewriter.analysis.state import has_unseen_forward, is_lasting, is_unseen, modules_of, state_of
from rewriter.analysis.values import ARRAYS, DATA, Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject

_METER = """
class Meter:
    total = 0.0

    def add(self, x):
        self.total = self.total + x.sum()
        return self.total
"""


@rule(
    Stage.REPORT,
    ("export", "onnx", "jax"),
    refuses=[
        Example("return x + self.meter.add(x)", "self.meter = Meter()", _METER),
        Example(
            "for layer in self.layers:\n    x, layer.last = x + layer.last, x.detach()\nreturn x",
            "self.layers = nn.ModuleList([Block()])",
            "class Block(nn.Module):\n    last = 0",
        ),
        Example("global CALLS\nCALLS += 1\nreturn x * CALLS", outside="CALLS = 0"),
    ],
    leaves=[
        Example("return x + Meter().add(x)", outside=_METER),
        Example("global CALLS\nCALLS += 1\nreturn x + 1", outside="CALLS = 0"),
    ],
)
def outside_state(subject: Subject) -> Outcomes:
    """Reports state that one call leaves for the next in a global variable, a helper object or another module.

    An exported program would silently start from the same state each time.
    """
    program, facts = subject.program, subject.facts
    found: list[tuple[ast.AST, str]] = [
        (place, ast.unparse(place))
        for place in _remembered(program, facts)
        if is_lasting(facts, place) and not modules_of(facts, getattr(place, "value", place))
    ]
    for node in subject.find(ast.Call):
        helper = getattr(node.func, "value", None)
        for function, unit in callee_units(program, facts, node):
            if unit.facts is None or getattr(function.receiver, "is_module", True) or not is_lasting(facts, node.func):
                continue
            owner = node.func if unit.source.node.name == "__call__" or helper is None else helper
            own = [parameter.arg for parameter in unit.source.node.args.args[:1]]
            found += [
                (node, f"{ast.unparse(owner)}.{place.attr}")
                for place in _remembered(program, unit.facts)
                if isinstance(place, ast.Attribute) and ast.unparse(place.value) in own
            ]
    found += [*_kept_by_others(subject), *_kept_by_unseen(subject)]
    for at, path in found:
        yield Refusal(at, f"`{path}` is kept for the next call, which export drops.", "Keep it in a buffer.")


def _kept_by_others(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield each write of carried state that no `forward` of the object that holds it can keep."""
    program, facts = subject.program, subject.facts
    parameters = {node.arg for node in ast.walk(subject.node) if isinstance(node, ast.arg)}
    for store in facts.stores.values():
        owners = {target for target in facts.value(store.owner).references if isinstance(target, Instance)}
        if ast.unparse(store.owner) not in parameters and is_lasting(facts, store.owner):
            if store.name in state_of(program, owners).carried:
                yield store.node, f"{ast.unparse(store.owner)}.{store.name}"
    endings = [last for node in ast.walk(subject.node) if isinstance(node, ast.Try) for last in node.finalbody]
    resets = [store for unit in subject.effects(endings).units for store in unit_effects(program, unit).stores]
    restored = {store.name for store in resets if store.value.constants}
    for node in subject.find(ast.Call):
        for function, unit in callee_units(program, facts, node):
            helper = function.receiver
            if isinstance(helper, Instance) and not helper.is_module and is_lasting(facts, node.func):
                written = {store.name for store in unit_effects(program, unit).stores} - restored
                for name in sorted(written.intersection(state_of(program, {helper}).carried)):
                    yield node, f"{ast.unparse(node.func).removesuffix(f'.{unit.source.node.name}')}.{name}"


def _kept_by_unseen(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield the writes of a lowered branch to a module whose `forward`, which would keep them, is in another file."""
    world, unit = subject.program.world, subject.unit
    lowered = {ast.unparse(node.args[1]) for node in subject.find(ast.Call) if subject.helper(node) == "commit"}
    for store in subject.facts.stores.values() if lowered and not world.is_live else ():
        modules = modules_of(subject.facts, store.owner)
        is_base = any(has_unseen_forward(world, module) and not is_unseen(module) for module in modules)
        is_argument = unit.source.owner is None and not unit.callers and not subject.value(store.owner).references
        if ast.unparse(store.owner) in lowered and (is_base or is_argument):
            yield store.node, f"{ast.unparse(store.owner)}.{store.name}"


def _remembered(program: Program, facts: Facts) -> Iterator[ast.Name | ast.Attribute]:
    """The attributes and global variables that a function reads, and then sets for its next call to read."""
    outer = {name for node in facts.excluded if isinstance(node, ast.Global) for name in node.names}
    if not facts.stores and not outer:
        return
    statements = [node for node in facts.excluded if isinstance(node, (ast.Assign, ast.AugAssign))]
    endings = [last for node in ast.walk(facts.function) if isinstance(node, ast.Try) for last in node.finalbody]
    restores = [node for last in endings for node in ast.walk(last) if isinstance(node, (ast.Assign, ast.AugAssign))]
    settled = {ast.unparse(place) for statement in restores for place in _targets(statement)}
    for statement in sorted(statements, key=lambda node: node.lineno):
        for place in _targets(statement):
            if not isinstance(place, (ast.Name, ast.Attribute)) or (path := ast.unparse(place)) in settled:
                continue
            settled.add(path)  # What follows the first write finds this call's own value.
            if (isinstance(place, ast.Attribute) or path in outer) and _carries(program, facts, statement, place):
                yield place


def _targets(statement: ast.Assign | ast.AugAssign) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _carries(program: Program, facts: Facts, write: ast.Assign | ast.AugAssign, place: ast.expr) -> bool:
    value, inside = facts.value(write.value), set(ast.walk(write))
    reads = [node for node in _reads(facts, place) if ast.unparse(node) == ast.unparse(place)]
    counts = isinstance(write, ast.AugAssign) or isinstance(write.value, ast.BinOp) and inside.intersection(reads)
    if isinstance(place, ast.Attribute) and facts.value(place.value).may_be(ARRAYS):
        return False
    is_data = value.is_fed() and value.holds(DATA | Kind.INPUT)
    if not counts and not (is_data and any(node.lineno <= write.lineno for node in reads)):
        return False
    others = [other for _, other in program.analysed() if other.function.name != facts.function.name]
    return any(node not in inside for other in (facts, *others) for node in _reads(other, place))


def _reads(facts: Facts, place: ast.expr) -> Iterator[ast.expr]:
    """The reads of a variable of that name, or of an attribute of that name on any object."""
    field = "id" if isinstance(place, ast.Name) else "attr"
    for node in facts.excluded:
        if getattr(node, field, None) == getattr(place, field) and isinstance(node.ctx, ast.Load):
            yield node
