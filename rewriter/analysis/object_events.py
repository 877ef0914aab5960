"""The reads and writes that a call makes in objects that outlive it, in order.

Each is followed back through variables and arguments to a path from a module or a global variable.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

from rewriter.analysis.construction import is_buffer
from rewriter.analysis.contracts import EAGER
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.effects import callee_units, passed_arguments
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import assigned_names, local_names
from rewriter.analysis.program import Program, Unit, names_overlap
from rewriter.analysis.references import is_module
from rewriter.analysis.signatures import defaults_of, parameters_of
from rewriter.analysis.state import modules_of
from rewriter.analysis.syntax import ancestors, arguments_of
from rewriter.analysis.values import ARRAYS, DATA, UNKNOWN, Kind, Place
from rewriter.sources.module import parents_in

_ADDING = ("append", "appendleft", "extend", "insert", "add")
_UPDATING = ("update", "setdefault")
_TAKING = ("pop", "popleft", "popitem")
_REORDERING = ("rotate", "reverse", "remove", "discard")
_METHODS = (*_ADDING, *_UPDATING, *_TAKING, *_REORDERING, "clear")
_ACCUMULATING = ("add_", "sub_", "mul_", "div_", "pow_", "neg_", "lerp_", "addcmul_", "addcdiv_")
_ANY_ITEM = "[]"


@dataclasses.dataclass(frozen=True)
class Path:
    root: Any
    """A module, the name of a global variable, or a parameter's `ast.arg`."""
    steps: tuple[str, ...]
    text: str = dataclasses.field(compare=False)

    def then(self, step: str) -> Path:
        is_named = step.startswith(".") and not any(earlier.startswith("[") for earlier in self.steps)
        return Path(self.root, (*self.steps, step), self.text + step if is_named else self.text)

    def overlaps(self, other: Path) -> bool:
        """Return whether a read of `other` may see a write to this path.

        An attribute that is set on a class is also read from its instances. To name a module reads nothing.
        """
        if not other.steps and not isinstance(other.root, str):
            return False
        if self.root != other.root:
            is_inherited = isinstance(self.root, str) and is_module(other.root)
            return is_inherited and self.steps[:1] == other.steps[:1] != ()
        pairs = zip(self.steps, other.steps, strict=False)
        return all(_may_be_same(a, b) for a, b in pairs)

    def holds(self, other: Path) -> bool:
        return self.root == other.root and other.steps[: len(self.steps)] == self.steps


def _may_be_same(a: str, b: str) -> bool:
    if a[0] == b[0] == ".":
        return names_overlap(a[1:], b[1:])
    return a == b or (_ANY_ITEM in (a, b) and a[0] == b[0])


@dataclasses.dataclass(frozen=True)
class Event:
    kind: Literal["read", "set", "keep", "add", "restore"]
    """`set` writes a constant, `keep` data or a flag. `add` builds on the old value. `restore` is in `finally`."""
    path: Path
    place: Place | None = None
    is_hidden: bool = False
    """For a module's own attribute, whether `forward-state` cannot see the write, in any method."""
    is_inside: bool = False
    """Whether it happens during a call of one of that module's methods."""


def events_of(program: Program, unit: Unit, with_reads: bool) -> list[Event]:
    """Return what a call of the function does, in order. Only the first of equal events is listed."""
    key = ("kept objects", unit, with_reads)
    if key not in program.memo:
        program.memo[key] = []  # What a recursive call sees.
        if unit.facts is not None:
            own = receivers_of(unit, unit.facts)
            events = _Reader(program, unit, unit.facts, with_reads).events()
            marked = [dataclasses.replace(e, is_inside=True) if e.path.root in own else e for e in events]
            program.memo[key] = list(dict.fromkeys(marked))
    return program.memo[key]


def receivers_of(unit: Unit, facts: Facts) -> set[Any]:
    """Return the modules of which it is a method, or a decorator's wrapper. A plain function is neither."""
    nested = [node for node in facts.before if isinstance(node, ast.FunctionDef) and node.args.args]
    firsts = [facts.before.get(node.body[0], {}).get(node.args.args[0].arg, UNKNOWN) for node in nested]
    own = unit.receivers() if unit.source.owner or unit.source.is_nested else ()
    return {*own, *(target for value in (unit.decorates, *firsts) for target in value.references)}


class _Reader:
    def __init__(self, program: Program, unit: Unit, facts: Facts, with_reads: bool) -> None:
        self.program, self.unit, self.facts, self.with_reads = program, unit, facts, with_reads

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return parents_in(self.facts.function)

    @functools.cached_property
    def variables(self) -> set[str]:
        scopes = [node for node in self.parents.values() if isinstance(node, ast.FunctionDef)]
        names = {name for scope in set(scopes) for name in local_names(scope)}
        names -= {name for node in self.facts.function.body if isinstance(node, ast.Nonlocal) for name in node.names}
        return names - {name for node in self.parents if isinstance(node, ast.Global) for name in node.names}

    def events(self) -> Iterator[Event]:
        kinds: Any = (ast.Assign, ast.AugAssign, ast.Delete, ast.Call)
        if self.with_reads:
            kinds += (ast.Name, ast.Attribute, ast.Subscript)
        nodes = [
            n for n, kept_away in self.facts.excluded.items() if isinstance(n, kinds) and "export" not in kept_away
        ]
        for node in sorted(nodes, key=lambda n: (n.end_lineno, n.end_col_offset, isinstance(n, ast.stmt))):
            if isinstance(node, ast.Call):
                yield from self._call(node)
            elif isinstance(node, ast.Delete):
                paths = [
                    path for target in node.targets if not isinstance(target, ast.Name) for path in self._paths(target)
                ]
                yield from self._write("add", node, paths, is_hidden=True)
            elif isinstance(node, ast.stmt):
                yield from self._assignment(node)
            elif self._is_read(node):
                yield from (Event("read", path) for path in self._paths(node))

    def _assignment(self, node: Any) -> Iterator[Event]:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        is_added = isinstance(node, ast.AugAssign)
        unpacked = [whole.elts if isinstance(whole, (ast.Tuple, ast.List)) else [whole] for whole in targets]
        for target in itertools.chain(*unpacked):
            if isinstance(target, ast.Name) and is_added and self.facts.value(target).only(Kind.CONTAINER):
                yield from self._write("add", node, [path.then(_ANY_ITEM) for path in self._paths(target)])
            elif isinstance(target, ast.Name):
                if any(isinstance(statement, (ast.Global, ast.Nonlocal)) for statement in self.facts.function.body):
                    paths = [] if target.id in self.variables else self._paths(target)
                    yield from self._write(self._kind(node, target), node, paths)
            elif isinstance(target, ast.Subscript) and (module := self._table_of(target.value)) is not None:
                yield from self._hidden_write(node, module, self.facts.value(target.slice).names(), node.value)
            elif isinstance(target, (ast.Attribute, ast.Subscript)):
                holder, kind = self.facts.value(target.value), self._kind(node, target)
                is_array = is_added and holder.only(Kind.STATIC) and not holder.references
                if not holder.may_be(ARRAYS) and (
                    isinstance(target, ast.Attribute) or holder.may_be(Kind.CONTAINER) or is_array
                ):
                    if kind == "add" and torch_layers(holder) and self.with_reads:  # Its `forward` is not read.
                        yield from (Event("read", path) for path in self._paths(target))
                    is_flag = kind == "keep" and not self._is_data(node.value) and not self._is_kept_already(target)
                    yield from self._write(kind, node, self._paths(target), is_hidden=is_flag)

    def _table_of(self, node: ast.AST) -> ast.expr | None:
        """Return the module in `module.__dict__`, `module._buffers` or `vars(module)`."""
        match node:
            case ast.Attribute(module, "__dict__" | "_buffers") | ast.Call(ast.Name("vars"), [module]):
                return module if modules_of(self.facts, module) else None
        return None

    def _hidden_write(self, node: Any, module: ast.expr, names: list[str], value: ast.expr) -> Iterator[Event]:
        """Yield the events of a write that bypasses `setattr`."""
        if self._is_traced_only(node):  # It is made for a tracer, and meant for that call alone.
            return
        for known in names or ["*"]:
            paths = [path.then(f".{known}") for path in self._paths(module)]
            is_added = isinstance(node, ast.AugAssign) or any(self._is_among(part, paths) for part in ast.walk(value))
            kind = "keep" if self._is_data(value) else "set"
            yield from self._write("add" if is_added else kind, node, paths, is_hidden=True)

    def _is_traced_only(self, node: ast.AST) -> bool:
        """Return whether a guard keeps eager mode away from `node`."""
        for inner, outer in itertools.pairwise([node, *self._around(node)]):
            if isinstance(outer, ast.If):
                test = self.facts.value(outer.test)
                if EAGER <= (test.false_under if inner in outer.body else test.true_under):
                    return True
        return False

    def _is_among(self, node: ast.AST, paths: list[Path]) -> bool:
        is_place = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        return is_place and not set(self._paths(node)).isdisjoint(paths)

    def _is_kept_already(self, target: ast.expr) -> bool:
        return any(
            store.node is target and (store.accumulates or store.decided) for store in self.facts.stores.values()
        )

    def _kind(self, node: Any, target: ast.expr) -> Any:
        if isinstance(node, ast.AugAssign):
            return "add"
        candidates = node.value.args if isinstance(node.value, ast.Call) else [node.value]
        terms = [term for term in candidates if isinstance(term, ast.BinOp)]
        if any(self._mentions(part, target) for term in terms for part in ast.walk(term)):
            return "add"
        return "keep" if self._is_data(node.value) or self._is_flag(node, target) else "set"

    def _is_flag(self, node: Any, target: ast.expr) -> bool:
        """Return whether the write flips a flag that has just decided a value."""
        if not (isinstance(node.value, ast.Constant) and isinstance(node.value.value, (bool, int, str))):
            return False
        tests = [n for n in self.facts.excluded if isinstance(n, (ast.If, ast.IfExp)) and n.lineno <= node.lineno]
        for test in (test for test in tests if any(self._mentions(part, target) for part in ast.walk(test.test))):
            if isinstance(test, ast.IfExp) or any(isinstance(inner, ast.Return) for inner in ast.walk(test)):
                return True
            later = [n for n in self.facts.excluded if isinstance(n, ast.Name) and n.lineno > (test.end_lineno or 0)]
            if not set(assigned_names([test])).isdisjoint(name.id for name in later):
                return True
        return False

    def _mentions(self, part: ast.AST, target: ast.expr) -> bool:
        """Return whether `part` reads the place that `target` writes."""
        match part:
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                return f"{ast.unparse(owner)}.{name}" == ast.unparse(target)
            case ast.Call(ast.Attribute(table, "get")) if isinstance(target, ast.Subscript):
                return ast.unparse(table) == ast.unparse(target.value)
        return self._is_among(part, self._paths(target))

    def _is_data(self, node: ast.AST) -> bool:
        return self.facts.value(node).is_fed() and self.facts.value(node).holds(DATA | Kind.INPUT)

    def _write(self, kind: Any, node: Any, paths: list[Path], is_hidden: bool = False) -> Iterator[Event]:
        for path in paths:
            yield Event("restore" if self._is_in_finally(node) else kind, path, self._place(node), is_hidden)

    def _is_in_finally(self, node: ast.AST) -> bool:
        pairs = itertools.pairwise([node, *self._around(node)])
        is_last = any(isinstance(outer, (ast.Try, ast.TryStar)) and inner in outer.finalbody for inner, outer in pairs)
        return is_last or self.facts.function.name == "__exit__"

    def _place(self, node: Any) -> Place:
        return self.unit.source.module.path, node.lineno

    def _call(self, node: ast.Call) -> Iterator[Event]:
        match node:
            case ast.Call(ast.Attribute(ast.Name("object"), "__setattr__"), [module, key, value]):
                yield from self._hidden_write(node, module, self.facts.value(key).names(), value)
            case ast.Call(ast.Attribute(table, "update"), [], entries) if holder := self._table_of(table):
                for entry in entries:
                    yield from self._hidden_write(node, holder, [entry.arg or "*"], entry.value)
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]) if self.with_reads:
                yield from (Event("read", path.then(f".{name}")) for path in self._paths(owner))
            case ast.Call(ast.Name("next"), [iterator, *_]):
                items = [path.then(_ANY_ITEM) for path in self._paths(iterator)]
                yield from self._write("add", node, items)
            case ast.Call(ast.Attribute(tensor, name)) if name in _ACCUMULATING and self._is_constant(tensor, node):
                yield from self._write("add", node, self._paths(tensor), is_hidden=True)
        if method := self._container_method(node.func):
            paths = self._paths(node.func.value)  # type: ignore[attr-defined]
            items = [path.then(_ANY_ITEM) for path in paths]
            is_data = any(map(self._is_data, arguments_of(node)))
            if method in (*_TAKING, "setdefault") and not isinstance(self.parents[node], ast.Expr):
                yield from (Event("read", path) for path in items)
            if method == "clear":
                yield from self._write("set", node, paths)
            elif method not in _UPDATING or is_data:
                yield from self._write("add", node, items)
        yield from self._callee_events(node)

    def _callee_events(self, node: ast.Call) -> Iterator[Event]:
        """Yield the events of the functions that `node` calls, with the arguments in the place of parameters."""
        called = self.facts.forwarded.get(node, node)
        for function, unit in callee_units(self.program, self.facts, called):
            events = events_of(self.program, unit, self.with_reads)
            passed = passed_arguments(self.facts, called, function, unit) if events else {}
            unused_defaults = {_default_of(unit, name) for name in passed}
            for event in (event for event in events if event.path.root not in unused_defaults):
                kind = "restore" if event.kind != "read" and self._is_in_finally(node) else event.kind
                if not isinstance(root := event.path.root, ast.arg):
                    yield dataclasses.replace(event, kind=kind)
                elif root.arg in passed:
                    for path in self._paths(passed[root.arg]):
                        path = functools.reduce(Path.then, event.path.steps, path)
                        yield Event(kind, path, event.place and self._place(node))
                elif root is unit.source.node.args.vararg and event.path.steps[:1] == (_ANY_ITEM,):
                    extra = [argument for argument in called.args if argument not in passed.values()]
                    for path in (path for argument in extra for path in self._paths(argument)):
                        path = functools.reduce(Path.then, event.path.steps[1:], path)
                        yield Event(kind, path, event.place and self._place(node), is_hidden=True)

    def _is_constant(self, tensor: ast.expr, change: ast.Call) -> bool:
        """Return whether it is no buffer, and no input goes into the change. Export then makes that once, for good."""
        if not isinstance(tensor, ast.Attribute) or any(self.facts.value(value).is_fed() for value in change.args):
            return False
        modules = modules_of(self.facts, tensor.value)
        return any(is_buffer(self.program.resolver, module, tensor.attr) is False for module in modules)

    def _container_method(self, node: ast.AST) -> str:
        if not isinstance(node, ast.Attribute) or node.attr not in _METHODS:
            return ""
        holder = self.facts.value(node.value)
        is_container = holder.may_be(Kind.CONTAINER) or (holder.only(Kind.STATIC) and not holder.references)
        return node.attr if is_container and not holder.may_be(ARRAYS) else ""

    def _is_read(self, node: Any) -> bool:
        """Return whether the value is used here, and not just named, written to, or passed to a known callee."""
        parent = self.parents.get(node)
        if not isinstance(node.ctx, ast.Load) or self._container_method(node):
            return False
        if isinstance(parent, (ast.Attribute, ast.Subscript)) and parent.value is node:
            call = self.parents.get(parent)
            if not (isinstance(call, ast.Call) and call.func is parent and isinstance(parent, ast.Attribute)):
                return False
            return not (parent.attr in _ACCUMULATING or self._container_method(parent) or call in self.facts.callees)
        value = self.facts.value(node)
        if isinstance(parent, ast.Assign) and all(isinstance(target, ast.Name) for target in parent.targets):
            return not value.only(Kind.CONTAINER) and not value.references
        call = self.parents.get(parent) if isinstance(parent, ast.keyword) else parent
        if call in self.facts.callees and (value.references or value.may_be(Kind.CONTAINER)):
            return False
        statement = next(outer for outer in self._around(node) if isinstance(outer, ast.stmt))
        # A count that only feeds itself changes no result.
        targets = statement.targets if isinstance(statement, (ast.Assign, ast.Delete)) else []
        return not any(not isinstance(t, ast.Name) and self._mentions(node, t) for t in targets)

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        return ancestors(self.parents, node)

    def _paths(self, node: Any, depth: int = 0) -> list[Path]:
        """Return the paths that an expression may stand for. `depth` counts the variables followed so far."""
        modules = modules_of(self.facts, node)
        if isinstance(node, ast.Name) and node not in self.facts.values:  # The target of `del` is not evaluated.
            variables = next((self.facts.before[n] for n in self._around(node) if n in self.facts.before), {})  # type: ignore[index]
            modules = {r for r in variables.get(node.id, UNKNOWN).references if is_module(r)}
        if modules:
            return [Path(module, (), ast.unparse(node)) for module in modules]
        match node:
            case ast.Call(ast.Name("type"), [instance]) | ast.Attribute(instance, "__class__"):
                return [Path("type", (), ast.unparse(node))] if modules_of(self.facts, instance) else []
            case ast.Attribute(holder, name):
                return [path.then(f".{name}") for path in self._paths(holder, depth)]
            case ast.Starred(holder):
                return [path.then(_ANY_ITEM) for path in self._paths(holder, depth)]
            case ast.Subscript(holder, key):
                is_constant = isinstance(key, ast.Constant) and isinstance(key.value, str)
                step = f"[{ast.unparse(key)}]" if is_constant else _ANY_ITEM
                return [path.then(step) for path in self._paths(holder, depth)]
            case ast.Name(name) if name not in self.variables:
                return [Path(name, (), name)]
            case ast.Name(name) if depth < 3:
                sources = definitions_of(name, node, self.parents)
                paths = [path for source in sources if source is not None for path in self._paths(source, depth + 1)]
                if None in sources:
                    loops = [n for n in self._around(node) if isinstance(n, ast.For) and ast.unparse(n.target) == name]
                    items = [path.then(_ANY_ITEM) for loop in loops for path in self._paths(loop.iter, depth + 1)]
                    paths += [*self._parameter(name), *(path for path in items if isinstance(path.root, ast.arg))]
                return paths
        return []

    def _parameter(self, name: str) -> list[Path]:
        """Return the paths of a parameter. A list or a dictionary that is its default lasts as a global does."""
        arguments = self.facts.function.args
        is_kept = isinstance(defaults_of(arguments).get(name), (ast.List, ast.Dict))
        roots = [root for root in (*parameters_of(arguments), arguments.vararg) if root and root.arg == name]
        defaults = [_default_of(self.unit, name)] if is_kept else []
        return [Path(root, (), name) for root in (*roots, *defaults)]


def _default_of(unit: Unit, parameter: str) -> str:
    """Return the root of the paths into a parameter's default value."""
    return f"{unit.source.qualname}.{parameter}"
