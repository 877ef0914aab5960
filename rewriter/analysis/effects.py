"""What a piece of code does besides computing values: what it writes, draws, prints or may fail at."""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts, data_dependence, helpers, operators
from rewriter.analysis.borrowing import changed_through_containers, is_kept_by_module, lenders
from rewriter.analysis.facts import CallSite, Facts, Store
from rewriter.analysis.indirect_writes import indirect_write, is_plain_object
from rewriter.analysis.introspection import variable_questions
from rewriter.analysis.layers import LayerCall, layer_call, writing_hook
from rewriter.analysis.libraries import is_given_inplace, is_in_place
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import Config, External, Function, Instance, Nested, classes_of, is_built, is_module
from rewriter.analysis.reshaping import reshapes_in_place, reshapes_own_tensor
from rewriter.analysis.signatures import argument_nodes, parameters_of
from rewriter.analysis.syntax import attribute_of, owner_of
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind, Mark


class Draws(enum.IntEnum):
    NEVER = 0
    IN_TRAINING = 1
    ALWAYS = 2


@dataclasses.dataclass
class Effects:
    stores: list[Store] = dataclasses.field(default_factory=list)
    """The attribute writes that stand in the code itself."""
    called_stores: dict[ast.Call, set[tuple[str, str]]] = dataclasses.field(default_factory=dict)
    """For each call, the owner (as the caller spells it) and the name of each attribute that it writes."""
    called_changes: dict[ast.Call, set[tuple[str, str]]] = dataclasses.field(default_factory=dict)
    """Those of `called_stores` that are tensors which the call changes in place."""
    mutated: list[ast.expr] = dataclasses.field(default_factory=list)
    """Expressions whose tensors or containers are changed in place."""
    mutated_arguments: bool = False
    """Whether one of those may be an argument of the function."""
    mutated_items: list[ast.expr] = dataclasses.field(default_factory=list)
    """Lists, tuples and dictionaries, some of whose tensors a callee changes in place."""
    draws: Draws = Draws.NEVER
    risky: bool = False
    """It may fail for some values, or is costly, so it must not run needlessly."""
    steep: bool = False
    """If its result is not used, its gradient may be NaN and not zero."""
    reads_weights: bool = False
    """It reads tensors that are not in local variables."""
    blockers: list[ast.AST] = dataclasses.field(default_factory=list)
    """Places in the code itself that still read tensor values."""
    units: set[Unit] = dataclasses.field(default_factory=set)
    """All the functions that it calls, at any depth."""
    obstacles: list[str] = dataclasses.field(default_factory=list)
    """What no graph can do conditionally. Each completes the sentence "The branch ..."."""

    @property
    def writes(self) -> bool:
        return bool(self.stores or self.called_stores or self.mutated or self.mutated_items)

    @property
    def may_run_needlessly(self) -> bool:
        """Return whether it may run with its result unused, once its variables are cut off from gradients."""
        return not (self.risky or self.draws or (self.steep and self.reads_weights))


def effects_of(program: Program, facts: Facts, nodes: Iterable[ast.AST], is_whole: bool = False) -> Effects:
    """Return the effects of the parts of `nodes` that some tracer runs. With `is_whole` they are all of a function."""
    collector = _Collector(program, facts, is_whole)
    found = collector.found
    seen: set[ast.AST] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node in seen or facts.excluded.get(node) == contracts.TRACERS:
            continue
        if isinstance(node, ast.stmt) and node not in facts.excluded and node is not facts.function:
            continue
        if isinstance(node, ast.If) and facts.value(node.test).known_truth() is not None and _asks_mode(node.test):
            # What the other mode runs was not analysed, and the model may be switched to it.
            found.risky, found.draws = True, max(found.draws, Draws.IN_TRAINING)
        seen.add(node)
        collector.visit(node)
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Name):
            nested = facts.nested_functions(node)
            pending += [function for function in nested if function in facts.excluded]
            found.reads_weights |= bool(nested) and not is_whole  # Its variables are no operands.
    found.stores = [store for (node, _), store in facts.stores.items() if node in seen]
    tokens = [token for node in found.mutated for token in facts.value(node).storage]
    found.mutated_arguments = any(isinstance(token, str) and "." not in token for token in tokens)
    sources = list(lenders(program, facts, seen, found.mutated))
    found.risky |= bool(sources or found.mutated_items)
    if not is_whole:
        held = sorted(map(ast.unparse, found.mutated_items))
        found.obstacles += [f"changes `{name}` in place, inside a container that outlives it" for name in held]
    kept = sorted(ast.unparse(source) for source in sources if is_kept_by_module(facts, source))
    found.obstacles += [f"changes tensors in place that it takes from `{source}`" for source in kept]
    if not is_whole:
        found.obstacles += variable_questions(facts.function, seen)
    return found


def _asks_mode(test: ast.expr) -> bool:
    return any(attribute_of(node) == "training" for node in ast.walk(test))


def unit_effects(program: Program, unit: Unit) -> Effects:
    key = ("effects", unit)
    if key not in program.memo:
        program.memo[key] = Effects(risky=True)  # What a recursive call sees.
        if unit.facts is not None:
            program.memo[key] = effects_of(program, unit.facts, unit.source.node.body, is_whole=True)
    return program.memo[key]


def callee_units(program: Program, facts: Facts, node: ast.AST) -> Iterator[tuple[Function, Unit]]:
    """Yield each function that `node` may call, with the unit of each of its layers, in the order of the source."""
    functions = [callee.function for callee in facts.callees.get(node, ())]
    for function in sorted(functions, key=_definition_place):
        for layer in function.layers:
            if (unit := program.unit_of(layer.source)) is not None:
                yield function, unit


def _definition_place(function: Function) -> list[tuple[str, int]]:
    return [(layer.source.module.path, layer.source.first_line) for layer in function.layers]


def passed_arguments(facts: Facts, node: ast.Call, function: Function, unit: Unit) -> dict[str, ast.expr]:
    """Return the expression that the call passes for each parameter, the receiver included."""
    signature = unit.source.node.args
    passed = argument_nodes(signature, node, function.receiver is not None)
    if function.receiver is not None and parameters_of(signature):
        is_method = any(isinstance(r, Function) for r in facts.value(node.func).references)
        holders = facts.value(owner_of(node.func)).references
        if any(isinstance(holder, Instance) for holder in holders) and function.receiver not in holders:
            is_method = False  # An attribute holds a method of another object.
        passed[parameters_of(signature)[0].arg] = owner_of(node.func) if is_method else node.func
    return passed


def is_log_call(facts: Facts, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = facts.external(node.func)
    if name in contracts.LOG_FUNCTIONS:
        return not any(keyword.arg == "file" and "std" not in ast.unparse(keyword.value) for keyword in node.keywords)
    if not isinstance(node.func, ast.Attribute) or node.func.attr not in contracts.LOG_METHODS:
        return False
    owner = ast.unparse(node.func.value).rpartition(".")[2]
    return name.startswith("logging.") or (not name and owner.strip("_").lower() in ("logger", "log"))


def is_tensor_data(facts: Facts, node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Attribute) and node.attr == "data" and facts.value(node.value).may_be(ARRAYS | Kind.INPUT)
    )


def drawing_call(facts: Facts, node: ast.AST) -> str:
    """Return `"sampler"` or `"dropout"` for a call that draws from torch's generator, else an empty string."""
    site = facts.calls.get(node)  # type: ignore[call-overload]
    if site is None:
        return ""
    callee = facts.value(site.node.func)
    names = [r.name for r in callee.references if isinstance(r, External)]
    names += [f"{cls.__module__}.{cls.__name__}" for cls in classes_of(callee)]
    if any(name.startswith("torch.") and name.rpartition(".")[2] in contracts.DROPOUTS for name in names):
        return "dropout"
    of_tensor = site.name.startswith("torch.") or (not site.name and site.receiver and site.receiver.may_be(ARRAYS))
    return "sampler" if of_tensor and site.operation.rstrip("_") in contracts.SAMPLERS else ""


class _Collector:
    def __init__(self, program: Program, facts: Facts, is_whole: bool) -> None:
        self.program, self.facts, self.is_whole, self.found = program, facts, is_whole, Effects()

    def visit(self, node: Any) -> None:
        facts, found = self.facts, self.found
        if node in facts.tests and node not in facts.guesses:
            found.blockers.append(node)
        if isinstance(node, (ast.Call, ast.With, ast.AugAssign)):
            if obstacle := indirect_write(self.program.resolver, facts, node):
                found.obstacles.append(obstacle)
        if isinstance(node, ast.Call) and node in facts.calls:
            self._call(facts.calls[node])
        elif isinstance(node, ast.Attribute):
            is_field = is_plain_object(facts, node.value)
            value = facts.value(node)
            is_tensor = value.may_be(ARRAYS) or (value.may_be(UNSURE) and (value.fed or is_field))
            found.reads_weights |= is_tensor and not facts.value(node.value).may_be(ARRAYS | Kind.INPUT)
            if isinstance(node.ctx, ast.Store) and is_tensor_data(facts, node):
                found.mutated.append(node.value)
            self._follow(node)
        elif isinstance(node, ast.Subscript):
            found.risky |= facts.value(node.slice).holds(DATA)
            if not isinstance(node.ctx, ast.Load):
                found.mutated.append(node.value)
        elif isinstance(node, ast.BinOp):
            self._arithmetic(node.op, node.left, node.right)
        elif isinstance(node, ast.AugAssign):
            self._arithmetic(node.op, node.target, node.value)
            if facts.value(node.target).may_be(ARRAYS | UNSURE | Kind.CONTAINER):
                found.mutated.append(node.target)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and self._has_unknown_effect(node.value):
            found.obstacles.append(f"calls `{ast.unparse(node.value.func)}`, whose effect cannot be undone")
        elif isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await)):
            found.obstacles.append("yields")
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            found.obstacles.append(f"writes the outer variable `{node.names[0]}`")

    def _has_unknown_effect(self, node: ast.Call) -> bool:
        """Return whether no effect is known of a call whose result is dropped, and which is thus made for one."""
        facts, site = self.facts, self.facts.calls.get(node)
        if site is None or site.name.startswith(f"{contracts.RUNTIME}.") or is_log_call(facts, node):
            return False
        if site.name.startswith("torch."):  # All but its operators may set a mode, such as that for gradients.
            is_operator = is_in_place(site.operation) or site.operation in operators.TABLES["known"]
            return not (is_operator or site.name.startswith(contracts.IDLE_PREFIXES) or node in facts.forwarded)
        is_read = node in facts.callees or facts.nested_functions(node.func)
        if is_read or any(store is node for store, _ in facts.stores) or site.operation in contracts.IDLE_METHODS:
            return False
        owners = site.receiver.references if site.receiver else frozenset()
        if owners and not site.name and not any(isinstance(owner, (Instance, External)) for owner in owners):
            return False  # A configuration's methods put its own fields in order, whatever the inputs.
        alone = _Collector(self.program, facts, self.is_whole)
        alone._call(site)
        is_left_to_tracer = alone.found.risky and (not site.name or site.name in contracts.CHECKS)
        return not (alone.found.writes or alone.found.obstacles or is_left_to_tracer or site.name == "builtins.next")

    def _arithmetic(self, op: ast.operator, left: ast.expr, right: ast.expr) -> None:
        varies = [self.facts.value(side).may_be(DATA | UNSURE) for side in (left, right)]
        if isinstance(op, (ast.FloorDiv, ast.Mod)):
            self.found.risky |= varies[1]
        elif isinstance(op, ast.MatMult):
            self.found.risky = True
        elif isinstance(op, (ast.Mult, ast.Div, ast.Pow)):
            by_constant = isinstance(op, (ast.Mult, ast.Div)) and isinstance(right, ast.Constant)
            self.found.steep |= any(varies) and not by_constant
            self.found.risky |= not isinstance(op, ast.Mult) and self.facts.value(right).may_be(Kind.HOST)

    def _call(self, site: CallSite) -> None:
        facts, found, name = self.facts, self.found, site.name
        references = facts.value(site.node.func).references
        if site.node in facts.forwarded:
            self._call(facts.calls[facts.forwarded[site.node]])
            found.risky |= name in contracts.MAPS
            return
        if data_dependence.reads_values(site):
            found.blockers.append(site.node)
        if (layer := layer_call(self.program.resolver, facts.value(site.node.func))) is not None:
            self._layer(site, layer)
        elif hook := writing_hook(self.program.resolver, facts.value(site.node.func)):
            found.obstacles.append(f"calls `{ast.unparse(site.node.func)}`, where {hook} writes state")
        if name == "builtins.next" and self.is_whole and site.args and Mark.ITERATOR in site.args[0].marks:
            found.risky, found.mutated = True, [*found.mutated, site.node.args[0]]  # No caller sees a local one move.
        elif name.startswith(contracts.OUTSIDE_WORLD):
            found.obstacles.append(f"calls `{ast.unparse(site.node.func)}`, which no graph can do")
        elif name.startswith(contracts.HOST_RANDOM):
            found.obstacles.append("draws from a random generator that is not torch's")
        elif name.startswith(f"{contracts.RUNTIME}."):
            found.risky |= site.operation not in helpers.HARMLESS or "guarded" in site.keywords
            if site.operation in helpers.DRAWING:
                found.draws = Draws.ALWAYS
            if site.operation in helpers.MUTATING:
                found.mutated += site.node.args[:1]
        elif name.startswith(("builtins.", "math.", "numpy.", "operator.", "typing.")):
            found.risky |= any(value.may_be(DATA) for value in site.args) and name.startswith(("math.", "numpy."))
            if name.startswith("operator.") and site.operation.strip("_") in contracts.WRITING_OPERATORS:
                found.mutated += site.node.args[:1]
            found.risky |= site.operation in ("map", "filter")  # What they call is not followed.
        elif self._follow(site.node) or any(isinstance(target, (Nested, Config)) for target in references):
            pass
        elif name.startswith(contracts.STATIC_PREFIXES) and site.operation not in contracts.TENSOR_PREDICATES:
            found.risky |= name in contracts.CHECKS
        else:
            self._unread_call(site, references)

    def _unread_call(self, site: CallSite, references: frozenset[Any]) -> None:
        """Add the effects of a function or a method whose source is not read."""
        found, receiver, operation = self.found, site.receiver, site.operation
        owner = owner_of(site.node.func)
        if any(isinstance(target, Instance) or is_built(target) for target in references):
            found.risky = found.reads_weights = True
            return
        owners = self.facts.value(owner).references
        if operation in contracts.MODULE_WRITES and any(is_module(target) or is_built(target) for target in owners):
            found.obstacles.append(f"calls `{ast.unparse(site.node.func)}`, whose effect cannot be undone")
        if kind := drawing_call(self.facts, site.node):
            flag = operators.argument(site, 2, "training")
            follows_mode = kind == "dropout" and flag is not None and not isinstance(flag, ast.Constant)
            found.draws = max(found.draws, Draws.IN_TRAINING if follows_mode else Draws.ALWAYS)
        elif (site.name.startswith("torch.") or not site.name) and operators.draws(site):
            follows_mode = any("training" in ast.unparse(node) for node in ast.iter_child_nodes(site.node))
            found.draws = max(found.draws, Draws.IN_TRAINING if follows_mode else Draws.ALWAYS)
        found.mutated += operators.hidden_writes(site)
        found.mutated += [keyword.value for keyword in site.node.keywords if keyword.arg == "out"]
        if site.name:
            if is_in_place(operation) or is_given_inplace(site):
                found.mutated += site.node.args[:1]
        elif receiver is not None:
            if reshapes_in_place(self.facts, site.node) and not reshapes_own_tensor(self.facts, site.node):
                found.obstacles.append(f"changes a shape in place, with `{operation}`")
            is_container = not receiver.only(ARRAYS | Kind.NONE | Kind.UNBOUND)
            if is_in_place(operation) or (is_container and operation in contracts.CONTAINER_WRITES):
                if not (receiver.only(ARRAYS) and self._makes_new(owner)):
                    found.mutated.append(owner)
                found.risky |= receiver.may_be(UNSURE)
            if operation == "register_buffer" or not receiver.may_be(DATA | UNSURE):
                return
        operation = operation.rstrip("_")
        found.steep |= operation in contracts.UNBOUNDED_SLOPE
        cheap = (
            contracts.CHEAP_AND_SAFE,
            contracts.UNBOUNDED_SLOPE,
            contracts.STATIC_MEMBERS,
            contracts.STATIC_FUNCTIONS,
        )
        found.risky |= not any(operation in table for table in (*cheap, contracts.SHAPE_FUNCTIONS))
        found.risky |= any(value.may_be(Kind.RAGGED) for value in site.inputs) or "rounding_mode" in site.keywords

    def _makes_new(self, node: ast.expr) -> bool:
        site = self.facts.calls.get(node)  # type: ignore[call-overload]
        if site is None:
            return isinstance(node, ast.BinOp)
        if is_in_place(site.operation) and isinstance(site.node.func, ast.Attribute):
            return self._makes_new(site.node.func.value)
        makers = contracts.CHEAP_AND_SAFE | contracts.UNBOUNDED_SLOPE | contracts.SAMPLERS | contracts.LIKES
        return site.operation in makers - contracts.VIEWS and node not in self.facts.callees

    def _layer(self, site: CallSite, layer: LayerCall) -> None:
        found, callee = self.found, ast.unparse(site.node.func)
        found.risky = found.reads_weights = True
        inner = self._inner_effects(layer)
        if layer.changes_input or any(effects.mutated_arguments for effects in inner if layer.aliases):
            found.mutated += [node for node in site.node.args[:1] if self.facts.value(node).storage]
        is_named = isinstance(site.node.func, ast.Attribute)
        if layer.tracks_statistics and is_named:
            changed = {(callee, name) for name in contracts.RUNNING_STATISTICS}
            found.called_stores[site.node], found.called_changes[site.node] = changed, changed
        elif layer.tracks_statistics or any(effects.stores or effects.called_stores for effects in inner):
            found.obstacles.append(f"calls `{callee}`, which writes state that cannot be named here")
        if layer.hidden_write:
            found.obstacles.append(f"calls `{callee}`, where {layer.hidden_write} writes state")
        own = Draws.IN_TRAINING if layer.draws_in_training else Draws.NEVER
        found.draws = max(found.draws, Draws.ALWAYS if layer.always_draws else own, *(e.draws for e in inner))
        found.obstacles += [f"calls `{callee}`, which {reason}" for e in inner for reason in e.obstacles[:1]]

    def _inner_effects(self, layer: LayerCall) -> list[Effects]:
        """Return the effects of the modules that a container of torch's calls."""
        methods = [self.program.resolver.attribute(module, "forward") for module in layer.inner]
        functions = [target for method in methods if method for target in method.references]
        sources = [own.source for function in functions if isinstance(function, Function) for own in function.layers]
        units = [unit for source in sources if (unit := self.program.unit_of(source)) is not None]
        self.found.units.update(units)
        return [unit_effects(self.program, unit) for unit in units]

    def _follow(self, node: Any) -> bool:
        """Add the effects of the functions that `node` calls. Return whether it calls any."""
        called = list(callee_units(self.program, self.facts, node))
        for function, unit in called:
            inner, found = unit_effects(self.program, unit), self.found
            found.units |= inner.units | {unit}
            if unit.source is not function.layers[-1].source and not inner.stores and not inner.called_stores:
                continue  # A decorator that only passes the call on.
            found.draws = max(found.draws, inner.draws)
            found.risky |= inner.risky
            found.steep |= inner.steep
            found.reads_weights |= inner.reads_weights
            found.obstacles += [f"calls `{unit.source.qualname}`, which {reason}" for reason in inner.obstacles[:1]]
            if isinstance(node, ast.Call) and unit.facts is not None:
                self._translate(node, passed_arguments(self.facts, node, function, unit), unit, unit.facts, inner)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and unit.facts is not None:
                self._translate(node, {unit.source.node.args.args[0].arg: node.value}, unit, unit.facts, inner)
            elif any(store.accumulates or store.value.is_fed() for store in inner.stores):
                found.obstacles.append(f"reads `{unit.source.qualname}`, a property that writes attributes")
        return bool(called)

    def _translate(self, node: Any, passed: dict[str, ast.expr], unit: Unit, facts: Facts, inner: Effects) -> None:
        """Add what a callee writes, in the caller's terms."""
        found, changed = self.found, set().union(*inner.called_changes.values())
        for argument in changed_through_containers(
            self.program, node, passed, facts, inner.mutated, inner.mutated_items
        ):
            value = self.facts.value(argument)
            if value.holds(ARRAYS | UNSURE):
                (found.mutated_items if value.may_be(Kind.CONTAINER) else found.mutated).append(argument)
        for target in inner.mutated:
            for token in facts.value(target).storage:
                if token in passed:
                    found.mutated.append(passed[token])
                elif not isinstance(token, str) or "." not in token or facts is self.facts:
                    continue
                elif facts.value(target).only(ARRAYS) and _is_module_attribute(facts, token):
                    changed.add((token.rpartition(".")[0], token.rpartition(".")[2]))
                else:
                    found.obstacles.append(f"calls `{unit.source.qualname}`, which changes `{token}` in place")
        written = {
            (ast.unparse(store.owner), store.name) for store in inner.stores if _may_be_module(facts, store.owner)
        }
        for owner, name in written.union(changed, *inner.called_stores.values()):
            root, dot, rest = owner.partition(".")
            spelled = ast.unparse(passed[root]) + dot + rest if root in passed else "?"
            found.called_stores.setdefault(node, set()).add((spelled, name))
            if (owner, name) in changed:
                found.called_changes.setdefault(node, set()).add((spelled, name))


def _is_module_attribute(facts: Facts, path: str) -> bool:
    return any(
        f"{ast.unparse(owner)}.{name}" == path and _may_be_module(facts, owner)
        for (_, name), owner in facts.loads.items()
    )


def _may_be_module(facts: Facts, node: ast.AST) -> bool:
    return any(map(is_module, facts.value(node).references))
