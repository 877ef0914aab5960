"""Which attributes one forward pass writes for the next to read."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts, Store
from rewriter.analysis.liveness import assigned_names, in_scope, read_names
from rewriter.analysis.program import Program, names_overlap
from rewriter.analysis.references import Instance, is_module
from rewriter.analysis.values import ARRAYS, DATA, NUMBERS, UNSURE, Kind, Place, Value
from rewriter.sources.module import SourceFunction, blocks_of

HAS_EXPORTED_FORM = "has exported form"
"""The key in `Program.memo` for the lines whose writes a rule has replaced under export."""


@dataclasses.dataclass(frozen=True)
class State:
    carried: tuple[str, ...] = ()
    """Attributes whose value depends on earlier inputs, and is read before it is written again."""
    tensors: tuple[str, ...] = ()
    """Those of `carried` that are given tensors."""
    cached: tuple[str, ...] = ()
    """Other attributes that are given tensors, and read."""


def modules_of(facts: Facts, owner: ast.AST) -> set[Instance]:
    return set(filter(is_module, facts.value(owner).references))


def is_unseen(module: Instance) -> bool:
    """Return whether it stands for the modules of other files whose methods a decorator wraps."""
    return isinstance(module.cls, SourceFunction)


def _is_among(facts: Facts, owner: ast.AST, instances: set[Instance]) -> bool:
    return not instances.isdisjoint(facts.value(owner).references)


def has_unseen_forward(resolver: Any, module: Instance) -> bool:
    """Return whether `forward` is in another file: in a subclass, or inside a decorator."""
    if resolver.is_live or not module.is_module:
        return False
    return is_unseen(module) or not resolver.method(module, "forward").references


def is_lasting(facts: Facts, node: ast.AST) -> bool:
    """Return whether `node` is reached from a module or a global variable, so that the next call finds it again."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    if not isinstance(node, ast.Name):
        return False
    nodes = list(ast.walk(facts.function))
    local = {n.arg for n in nodes if isinstance(n, ast.arg)}
    local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local -= {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
    return node.id not in local or bool(modules_of(facts, node))


def absence_test(node: ast.AST) -> tuple[ast.expr, str, bool] | None:
    """Return, for a test of whether an attribute is unset, the owner, the name, and the answer if it is unset."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=inner) if found := absence_test(inner):
            owner, name, answer = found
            return owner, name, not answer
        case ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=str(name))]):
            return owner, name, False
        case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
            match left:
                case ast.Attribute(value=owner, attr=name):
                    return owner, name, isinstance(op, ast.Is)
                case ast.Call(
                    func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), ast.Constant(value=None)]
                ):
                    return owner, name, isinstance(op, ast.Is)
    return None


def moved_tensor(node: ast.AST) -> ast.expr | None:
    """Return the tensor of `tensor.to(device)`, which changes no value."""
    match node:
        case ast.Call(ast.Attribute(tensor, "to"), [device], []) if ast.unparse(device).endswith("device"):
            return tensor
        case ast.Call(ast.Attribute(tensor, "to"), [], [ast.keyword("device")]):
            return tensor
    return None


def changes_nothing(facts: Facts, store: Store) -> bool:
    """Return whether the write only moves an attribute, or fills a cache with what no input's values decide."""
    if store.value.is_fed() or (store.accumulates and store.value.may_be(NUMBERS)):
        return False
    own = f"{ast.unparse(store.owner)}.{store.name}"
    paths = [token for token in store.value.storage if isinstance(token, str)]
    if any(own.replace("*", "") == path for path in paths) and not store.value.may_be(NUMBERS):
        return True
    fills = [n for n in ast.walk(facts.function) if isinstance(n, ast.If) and _tested_name(n.test) == store.name]
    return any(store.node in ast.walk(statement) for node in fills for statement in node.body)


def _tested_name(test: ast.expr) -> str | None:
    _, name, _ = absence_test(test) or (None, None, None)
    return name


def state_of(program: Program, modules: set[Instance]) -> State:
    key = ("state", frozenset(modules))
    if key not in program.memo:
        program.memo[key] = _state_of(program, modules)
    return program.memo[key]


def exported_state_of(program: Program, modules: set[Instance]) -> State:
    """Return the state without the writes that export does not run, as the code has or gets another form for it."""
    return _state_of(program, modules, program.memo.get(HAS_EXPORTED_FORM, set()))


def _state_of(program: Program, modules: set[Instance], replaced: set[Place] | None = None) -> State:
    stores = []
    for unit, facts in program.analysed():
        for store in (store for store in facts.stores.values() if _is_among(facts, store.owner, modules)):
            place = (unit.source.module.path, store.node.lineno)  # type: ignore[attr-defined]
            is_exported = place not in (replaced or ()) and "export" not in facts.excluded.get(store.node, ())
            if replaced is None or (is_exported and (store.decided or not _stores_back(facts, store))):
                stores.append((facts, store))
    stores = [(facts, store) for facts, store in stores if any(store.name in program.stored[m] for m in modules)]
    if not stores:
        return State()
    loads = {n for _, f in program.analysed() for (_, n), owner in f.loads.items() if _is_among(f, owner, modules)}
    exposed = {name for _, _, name in early_reads(program, modules)}
    if any(has_unseen_forward(program.resolver, module) for module in modules):  # That may read anything.
        exposed.add("*")
    carried, tensors, cached = set(), set(), set()
    for facts, store in stores:
        value = store.value
        counts = store.accumulates and value.only(NUMBERS | Kind.HOST) and not value.names()
        counts = counts or (store.accumulates and value.only(ARRAYS) and _is_arithmetic(facts, store))
        remembers = (store.decided or value.is_fed() or counts) and not changes_nothing(facts, store)
        if remembers and _among(store.name, exposed):
            carried.add(store.name)
            if value.only(ARRAYS):
                tensors.add(store.name)
        elif value.holds(ARRAYS | UNSURE) and _among(store.name, loads):
            cached.add(store.name)
    return State(*(tuple(sorted(names)) for names in (carried, tensors, cached - carried)))


def _is_arithmetic(facts: Facts, store: Store) -> bool:
    """Return whether the write computes a new value, where others only convert or cut the old one."""
    for statement in facts.before:
        match statement:
            case ast.AugAssign(target) | ast.AnnAssign(target, value=ast.BinOp()) if target is store.node:
                return True
            case ast.Assign(targets, ast.BinOp()) if store.node in targets:
                return True
    return False


def is_setting(facts: Facts, name: str, value: Value) -> bool:
    """Return whether neither the values nor the sizes of inputs go into the variable."""
    if value.holds(Kind.SHAPE) or (value.is_fed() and value.holds(DATA)):
        return False
    # Nothing is known of what a decorator's wrapper is given. What goes into an attribute's name is no tensor, though.
    keys = [key for node, _ in facts.loads if isinstance(node, ast.Call) for key in node.args[1:2]]
    return not (value.is_fed() and value.holds(UNSURE)) or name in read_names(keys)


def _stores_back(facts: Facts, store: Store) -> bool:
    """Return whether `setattr` is given a variable that holds the attribute's own value, or one made of settings."""
    match store.node:
        case ast.Call(func=ast.Name(id="setattr"), args=[_, _, ast.Name(id=variable)]):
            scopes = [
                n for n in ast.walk(facts.function) if isinstance(n, ast.FunctionDef) and store.node in ast.walk(n)
            ]
        case _:
            return False
    bindings = [node for node in in_scope(scopes[-1].body) if isinstance(node, ast.stmt) and not blocks_of(node)]
    bindings = [node for node in bindings if variable in assigned_names([node])]
    for node in bindings:
        if not isinstance(node, ast.Assign):
            return False
        moved = moved_tensor(node.value)
        if (node.value, store.name) not in facts.loads and not (moved and ast.unparse(moved) == variable):
            reads = [n for n in ast.walk(node.value) if isinstance(n, (ast.Name, ast.Attribute))]
            if variable in read_names(reads) or not all(
                is_setting(facts, ast.unparse(n), facts.value(n)) for n in reads
            ):
                return False
    return any((node.value, store.name) in facts.loads for node in bindings)  # type: ignore[attr-defined]


def early_reads(program: Program, modules: set[Instance]) -> list[tuple[Facts, ast.AST, str]]:
    """Return each read of an attribute that the call may not have written yet."""
    return _EarlyReads(program, modules).find()


def _among(name: str, names: Iterable[str]) -> bool:
    return any(names_overlap(name, other) for other in names)


class _EarlyReads:
    """Finds the attributes that a call may read before it has written them."""

    def __init__(self, program: Program, modules: set[Instance]) -> None:
        self.program, self.modules = program, modules
        self.reads: list[tuple[Facts, ast.AST, str]] = []
        self.visited: set[ast.AST] = set()
        self.running: list[ast.AST] = []

    def find(self) -> list[tuple[Facts, ast.AST, str]]:
        units = [(u, f) for u, f in self.program.analysed() if self._concerns(f)]
        # A decorator's wrapper runs before the method inside it, and was entered first.
        written: frozenset[str] = frozenset()
        for unit, facts in sorted(units, key=lambda pair: any(u in pair[0].callers for u, _ in units)):
            scopes = [n for n in ast.walk(facts.function) if isinstance(n, ast.FunctionDef)]
            for scope in (scopes[0], *scopes[:0:-1]):
                if scope not in self.visited:
                    after = self._function(facts, scope, written if scope.name == "forward" else frozenset())
                    written = after if unit.source.is_nested and not written else written
        return self.reads

    def _concerns(self, facts: Facts) -> bool:
        return any(_is_among(facts, owner, self.modules) for owner in facts.owners())

    def _function(self, facts: Facts, node: ast.FunctionDef, written: frozenset[str]) -> frozenset[str]:
        if node in self.running:
            return written
        self.visited.add(node)
        self.running.append(node)
        after = self._block(facts, node.body, written)
        self.running.pop()
        returns_early = any(isinstance(n, ast.Return) and n in facts.excluded for n in in_scope(node.body[:-1]))
        return written if returns_early else after

    def _block(self, facts: Facts, body: Sequence[ast.stmt], written: frozenset[str]) -> frozenset[str]:
        for statement in (s for s in body if s in facts.excluded and not isinstance(s, ast.FunctionDef)):
            own = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
            written = self._expressions(facts, {n for child in own for n in ast.walk(child)}, written)
            blocks = [block for block in blocks_of(statement) if block[0] in facts.excluded]
            ends = [self._block(facts, block, written) for block in blocks]
            if isinstance(statement, ast.If):
                is_certain = len(blocks) == 2 or (self.program.resolver.is_live and self._is_known(facts, statement))
                written = frozenset.intersection(*ends) if ends and is_certain else written
            elif isinstance(statement, ast.With) and ends:
                written = ends[0]
        return written

    def _is_known(self, facts: Facts, statement: ast.If) -> bool:
        return facts.value(statement.test).known_truth() is not None

    def _expressions(self, facts: Facts, nodes: set[ast.AST], written: frozenset[str]) -> frozenset[str]:
        for (node, name), owner in facts.loads.items():
            if node in nodes and name not in written and _is_among(facts, owner, self.modules):
                self.reads.append((facts, node, name))
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            ends = [
                self._function(unit.facts, unit.source.node, written)
                for _, unit in callee_units(self.program, facts, call)
                if unit.facts is not None and self._concerns(unit.facts)
            ]
            nested = facts.nested_functions(call.func)
            ends += [self._function(facts, node, written) for node in nested if isinstance(node, ast.FunctionDef)]
            written = frozenset.intersection(*ends) if ends else written
        own = [s for (n, _), s in facts.stores.items() if n in nodes and _is_among(facts, s.owner, self.modules)]
        return written.union(store.name for store in own)
