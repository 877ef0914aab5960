from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from rewriter.analysis.contracts import SAMPLERS
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.liveness import in_scope, local_names
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Nested
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS, DATA, Kind, Value
from rewriter.engine.code import Decorate, Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.torchax.gaps import BLOCKS, FACTORIES

REASON = "torchax leaves a tensor that is made without a device on the host, and cannot compute with it."


@rule(
    Stage.WORKAROUND,
    BLOCKS,
    fixes=[
        Example("return x + torch.arange(x.shape[1])"),
        Example("out = torch.zeros(3, 8)\nout[:, :4] = x\nreturn out"),
        Example("return x * SCALES", outside="SCALES = torch.linspace(1, 2, 4)"),
    ],
    leaves=[
        Example("return x + torch.arange(4, device=x.device) + torch.ones(4).to(x.device)"),
        Example("return x * torch.tensor(2.0)"),
    ],
)
def jax_constant(subject: Subject) -> Outcomes:
    """Tensors that are made without a device, or held in a global, are converted for jax.

    torchax converts a module's own tensors, and no others. Under jax alone, a decorator converts each where it first
    meets a converted one. One that the input is written into goes through `rt.torchax_tensor`, and is converted at
    once.
    """
    constants = [
        node
        for node in _host_tensors(subject.program, subject.facts)
        if not any(
            ast.unparse(mark).endswith("converts_constants")
            for mark in _running_function(subject, node).decorator_list
        )
    ]
    if written := [node for node in constants if _takes_input(subject, node)]:
        yield from (Edit(node, REASON, [Replace(node, call("{rt}.torchax_tensor", node))]) for node in written)
    elif constants:
        decorator = Decorate(_running_function(subject, constants[0]), expression("{rt}.torchax_converts_constants"))
        yield Edit(constants[0], REASON, [decorator])


def _running_function(subject: Subject, node: ast.AST) -> ast.FunctionDef:
    """Return the function that is running when `node` is. A decorator has returned before its wrapper is called."""
    scopes = [outer for outer in subject.ancestors(node) if isinstance(outer, ast.FunctionDef)]
    returns_function = any(isinstance(target, Nested) for target in subject.facts.result.references)
    return scopes[-2] if returns_function and len(scopes) > 1 else subject.node


def _host_tensors(program: Program, facts: Facts) -> Iterator[ast.expr]:
    """Yield the expressions that may give a tensor on the host, of more than one element."""
    nodes = [node for node in facts.values if "jax" not in facts.excluded.get(node, ())]
    moved = {_moved_by(facts, site) for site in facts.calls.values()}
    scopes = [n for n in facts.excluded if isinstance(n, (ast.FunctionDef, ast.Lambda))]
    own = functools.cache(lambda: {name for scope in (facts.function, *scopes) for name in local_names(scope)})
    for node in (node for node in nodes if isinstance(node, (ast.Call, ast.Name)) and node not in moved):
        if isinstance(node, ast.Name):
            is_tensor = facts.value(node) == Value(Kind.TENSOR, marks=facts.value(node).marks)
            if is_tensor and node.id not in own():
                yield node
        elif node in facts.calls and _makes_on_host(facts.calls[node]):
            yield node
        elif any(_leaks_host_tensor(program, unit) for _, unit in callee_units(program, facts, node)):
            yield node


def _moved_by(facts: Facts, site: CallSite) -> ast.AST | None:
    """Return the call that begins a chain of methods, where `site` ends it with a move to a device."""
    if site.operation == "torchax_tensor" and site.args:
        return site.node.args[0]
    targets = [*site.node.args, *(keyword.value for keyword in site.node.keywords)]
    if site.operation != "to" or not any("device" in ast.unparse(n) or facts.value(n).may_be(ARRAYS) for n in targets):
        return None
    node = _receiver(site.node)
    while isinstance(node, ast.Call) and not facts.external(node.func) and not facts.value(node).fed:
        node = _receiver(node)
    return node


def _receiver(node: ast.Call) -> ast.expr | None:
    return node.func.value if isinstance(node.func, (ast.Attribute, ast.Subscript)) else None


def _makes_on_host(site: CallSite) -> bool:
    if not site.name.startswith("torch.") or site.operation not in FACTORIES or "**" in site.keywords:
        return False
    if "device" in site.keywords:
        devices = set(site.keywords["device"].constants or ())
        return bool(devices) and devices <= {None, "cpu"}
    first = site.node.args[0] if site.args else None
    if site.operation in ("tensor", "as_tensor"):
        return first is not None and not site.args[0].only(Kind.STATIC | Kind.SHAPE | DATA)
    is_scalar = isinstance(first, (ast.Tuple, ast.List)) and not first.elts
    return not is_scalar


def _leaks_host_tensor(program: Program, unit: Unit) -> bool:
    """Return whether a host tensor may outlive the call: in its result, or in an attribute."""
    key = ("host tensors", unit)
    if key not in program.memo:
        program.memo[key] = False  # What a recursive call sees.
        values = [unit.result, *(store.value for store in unit.facts.stores.values())] if unit.facts else []
        if unit.facts is not None and any(map(_holds_constant, values)):
            program.memo[key] = any(_host_tensors(program, unit.facts))
        elif unit.facts is not None and unit.result.may_be(ARRAYS):
            program.memo[key] = _draws_on_host(unit.facts)
    return program.memo[key]


def _draws_on_host(facts: Facts) -> bool:
    """Return whether a sampler's result stays on the host. The analysis takes it for data, and not for a constant."""
    drawn = {site.node for site in facts.calls.values() if site.operation in SAMPLERS and _makes_on_host(site)}
    return bool(drawn) and bool(drawn - {_moved_by(facts, site) for site in facts.calls.values()})


def _holds_constant(value: Value) -> bool:
    return (value.may_be(ARRAYS) and not value.fed) or any(map(_holds_constant, value.parts()))


def _takes_input(subject: Subject, made: ast.expr) -> bool:
    """Return whether a statement changes the new tensor in place, with values from the inputs or the weights."""
    if not isinstance(made, ast.Call):
        return False
    statement = subject.statement_of(made)
    names = set()
    if isinstance(statement, ast.Assign) and made in ast.walk(statement.value):
        names = {ast.unparse(target) for target in statement.targets}
    for target in subject.effects(subject.node.body).mutated:
        if any(n is made or name_of(n) in names for n in ast.walk(target)) and subject.parent(target):
            others = [n for n in in_scope([subject.statement_of(target)]) if n not in ast.walk(target)]
            if any(subject.value(n).may_be(DATA | Kind.INPUT) and subject.value(n).fed for n in others):
                return True
    return False
