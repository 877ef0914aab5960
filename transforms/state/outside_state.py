from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis.contracts import GRAPH_CONTROL, RUNTIME
from rewriter.analysis.data_dependence import is_torch_layer
from rewriter.analysis.effects import unit_effects
from rewriter.analysis.indirect_writes import definitions_in
from rewriter.analysis.references import Instance
from rewriter.analysis.state import has_unseen_forward, is_lasting, is_unseen, modules_of, state_of
from rewriter.analysis.values import DATA, UNKNOWN, Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DROPPING_STATE
from rewriter.transforms.spellings import assignments_of
from rewriter.transforms.state.entries import kept_here

_METER = """
class Meter:
    total = 0.0

    def add(self, x):
        self.total = self.total + x.sum()
        return self.total
"""


@rule(
    Stage.REPORT,
    DROPPING_STATE,
    refuses=[
        Example("return x + self.meter.add(x)", "self.meter = Meter()", _METER),
        Example(
            "for layer in self.layers:\n    x, layer.last = x + layer.last, x.detach()\nreturn x",
            "self.layers = nn.ModuleList([Block()])",
            "class Block(nn.Module):\n    last = 0",
        ),
        Example("y = x + self.kept.sum()\nself.kept = x[x > 0]\nreturn y", "self.kept = torch.zeros(1)"),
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
    for at, path in (
        *kept_here(subject, is_container=False),
        *_kept_by_others(subject),
        *_kept_by_unseen(subject),
        *_kept_by_passed(subject),
        *_swapped_layers(subject),
        *_first_calls(subject),
    ):
        yield Refusal(at, f"`{path}` is kept for the next call, which export drops.", "Keep it in a buffer.")
    for store in subject.facts.stores.values():
        if store.value.may_be(Kind.RAGGED):
            if store.name in state_of(subject.program, modules_of(subject.facts, store.owner)).carried:
                reason = f"`{store.name}` is kept for the next call, and tensor values decide its shape."
                yield Refusal(store.node, reason, "Keep it at the largest size that it can have.")


def _kept_by_others(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield each write of carried state that no `forward` of the object that holds it can keep."""
    program, facts = subject.program, subject.facts
    if not facts.stores:
        return
    parameters = {node.arg for node in ast.walk(subject.node) if isinstance(node, ast.arg)}
    for store in facts.stores.values():
        owners = {target for target in facts.value(store.owner).references if isinstance(target, Instance)}
        if ast.unparse(store.owner) not in parameters and is_lasting(facts, store.owner):
            if store.name in state_of(program, owners).carried:
                yield store.node, f"{ast.unparse(store.owner)}.{store.name}"


def _kept_by_passed(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield each function that writes state, and is passed to code that calls it unseen, such as `Module.apply`."""
    facts = subject.facts
    for node in subject.find(ast.Call):
        name = facts.external(node.func)
        if node in facts.callees or node in facts.forwarded or name.startswith((RUNTIME, "builtins.", *GRAPH_CONTROL)):
            continue
        for argument in node.args:
            for function in definitions_in(facts.value(argument).references):
                yield from ((node, text) for text in _state_written(subject, function))


def _state_written(subject: Subject, function: ast.AST) -> Iterator[str]:
    """Yield the attributes that the function sets and that the model reads, and the global variables that it sets."""
    read = {name for _, facts in subject.program.analysed() for _, name in facts.loads}
    for node in ast.walk(function):
        match node:
            case ast.Attribute(_, name, ast.Store()) if name in read and not _is_constant(function, node):
                yield ast.unparse(node)
            case ast.Global([name, *_]):
                yield name


def _is_constant(function: ast.AST, target: ast.expr) -> bool:
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign) and target in node.targets]
    return any(isinstance(node.value, ast.Constant) for node in assignments)


def _swapped_layers(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield each write that gives a module's attribute another of its layers."""
    for store in subject.facts.stores.values():
        is_layer = any(
            getattr(target, "is_module", False) or is_torch_layer(target) for target in store.value.references
        )
        is_swap = any(isinstance(value, ast.Tuple) for _, value in assignments_of(subject.statement_of(store.node)))
        if is_layer and store.accumulates and is_swap and modules_of(subject.facts, store.owner):
            yield store.node, f"{ast.unparse(store.owner)}.{store.name}"


def _first_calls(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield each branch that learns from the inputs once, and notes that in a flag which no rule keeps."""
    program, facts = subject.program, subject.facts
    for branch in (node for node in subject.find(ast.If) if not subject.decides(node.test)):
        tested = [(name, owner) for (node, name), owner in facts.loads.items() if node in ast.walk(branch.test)]
        tested = [
            (name, owner) for name, owner in tested if any(name in program.stored[m] for m in modules_of(facts, owner))
        ]
        if not tested:
            continue
        effects = subject.effects(branch.body)
        stores = [*effects.stores, *(store for unit in effects.units for store in unit_effects(program, unit).stores)]
        if not (effects.called_changes or any(store.value.is_fed() and store.value.holds(DATA) for store in stores)):
            continue
        for name, owner in tested:
            values = {value for store in stores if store.name == name for value in store.value.constants or ()}
            modules = modules_of(facts, owner)
            starts = {c for m in modules for c in (program.resolver.attribute(m, name) or UNKNOWN).constants or [None]}
            if values - {None} and starts != values and name not in state_of(program, modules).carried:
                yield branch, f"{ast.unparse(owner)}.{name}"


def _kept_by_unseen(subject: Subject) -> Iterator[tuple[ast.AST, str]]:
    """Yield the writes of a lowered branch to a module whose `forward`, which would keep them, is in another file."""
    resolver, unit = subject.program.resolver, subject.unit
    lowered = {
        ast.unparse(node.args[1]) for node in subject.find(ast.Call) if subject.helper(node) == "rollback_unless"
    }
    if resolver.is_live or not lowered:
        return
    for store in subject.facts.stores.values():
        modules = modules_of(subject.facts, store.owner)
        is_base = any(has_unseen_forward(resolver, module) and not is_unseen(module) for module in modules)
        is_argument = unit.source.owner is None and not unit.callers and not subject.value(store.owner).references
        if ast.unparse(store.owner) in lowered and (is_base or is_argument):
            yield store.node, f"{ast.unparse(store.owner)}.{store.name}"
