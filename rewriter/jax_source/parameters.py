"""Tells flags from arrays: which parameters are used as Python values, here or in a callee, and which as arrays."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rewriter.analysis import libraries
from rewriter.analysis.facts import CallSite
from rewriter.analysis.liveness import assigned_names, in_scope, local_names
from rewriter.analysis.references import External
from rewriter.analysis.signatures import defaults_of, parameters_of
from rewriter.analysis.text_resolver import TextClass
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Definition, items_of
from rewriter.jax_source.resolver import is_class_name

if TYPE_CHECKING:
    from rewriter.jax_source.program import JaxProgram

_SETTINGS = ("int", "bool", "str")


class Roles:
    """Sorts the parameters of a program's functions into `flags` and `arrays`."""

    def __init__(self, program: JaxProgram) -> None:
        self._program, self._facts = program, program.all_facts
        self._locals: dict[Definition, set[str]] = {}
        self._assignments: dict[Definition, dict[str, list[ast.expr]]] = {}
        self.flags: set[ast.arg] = set()
        """Something needs their Python value."""
        self.arrays: set[ast.arg] = set()
        certain: set[ast.arg] = set()
        for node in self._facts.excluded:
            self.flags.update(origin for operand in self._python_operands(node) for origin in self._origins(operand))
            self.flags.update(filter(self._is_setting, self._compared(node)))
            self.arrays.update(origin for operand in self._array_operands(node) for origin in self._itself(operand))
            if isinstance(node, ast.Attribute) and node.attr in _ARRAY_MEMBERS:
                certain.update(self._itself(node.value))
        certain.update(p for p in program.scopes if isinstance(p, ast.arg) and _is_declared_array(p))
        self.flags -= certain
        self.arrays |= certain
        self._spread(certain)
        self.arrays -= self.flags

    def _spread(self, certain: set[ast.arg]) -> None:
        """Pass the roles on, from the parameters of each callee to those of its callers."""
        passes = [
            (signature.parameters[name], self._origins(node) - certain, self._itself(node))
            for call, signatures in self._program.uses.items()
            for signature in signatures
            for name, node in signature.passed_by(call).items()
        ]
        size = -1
        while size != (size := len(self.flags) + len(self.arrays)):
            for parameter, origins, itself in passes:
                if parameter in self.flags:
                    self.flags |= origins
                if parameter in self.arrays:
                    self.arrays |= itself

    # Where a value comes from

    def _owner(self, node: ast.Name) -> Definition | None:
        scope = self._program.scopes.get(node)
        while scope is not None:
            if scope not in self._locals:
                self._locals[scope] = set(local_names(scope))
            if node.id in self._locals[scope]:
                return scope
            scope = self._program.scopes.get(scope)
        return None

    def _assigned(self, scope: Definition) -> dict[str, list[ast.expr]]:
        if scope not in self._assignments:
            found = self._assignments[scope] = {}
            for node in in_scope(scope.body if isinstance(scope.body, list) else []):
                if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value is not None:
                    for name in assigned_names(node.targets if isinstance(node, ast.Assign) else [node.target]):
                        found.setdefault(name, []).append(node.value)
        return self._assignments[scope]

    def _itself(self, node: ast.AST) -> set[ast.arg]:
        """Return the parameter that `node` names, unless it was assigned since."""
        if not isinstance(node, ast.Name) or (scope := self._owner(node)) is None:
            return set()
        if node.id in self._assigned(scope) and node.id not in self._facts.value(node).storage:
            return set()
        return {parameter for parameter in parameters_of(scope.args) if parameter.arg == node.id}

    def _origins(self, start: ast.AST) -> set[ast.arg]:
        """Return the parameters from which plain Python computes `start`."""
        found: set[ast.arg] = set()
        pending, seen = [start], set()
        while pending:
            node = pending.pop()
            if node in seen or _is_identity_test(node):
                continue
            seen.add(node)
            if isinstance(node, ast.Name) and (scope := self._owner(node)) is not None:
                found |= self._itself(node)
                pending += self._assigned(scope).get(node.id, [])
            elif self._facts.value(node).may_be(ARRAYS):
                continue
            elif isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List)):
                pending += ast.iter_child_nodes(node)
            elif isinstance(node, ast.Call):
                if self._facts.external(node.func) in contracts.NUMBER_BUILTINS | contracts.CHOOSERS:
                    pending += node.args
        return found

    # How it is used

    def _python_operands(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yield the parts of `node` that cannot be tracers."""
        yield from (test for test in _tested(node) if isinstance(test, ast.Name) and self._is_switch(test))
        if isinstance(node, ast.Slice):
            yield from filter(None, (node.lower, node.upper, node.step))
        elif isinstance(node, ast.Subscript) and self._facts.value(node.value).only(Kind.CONTAINER):
            if not isinstance(node.slice, ast.Slice):
                yield node.slice
        elif isinstance(node, ast.Compare) and not _is_identity_test(node):
            is_key = isinstance(node.ops[0], (ast.In, ast.NotIn))
            others = [part for side in node.comparators for part in items_of(side)]
            if any(self._facts.value(part).names() for part in others):
                yield node.left
            if self._facts.value(node.left).names() and not is_key:
                yield from node.comparators
        elif isinstance(node, ast.Call) and node in self._facts.calls:
            yield from self._static_arguments(self._facts.calls[node])

    def _is_switch(self, name: ast.Name) -> bool:
        """Return whether a tested variable is a flag. `ok = x > 0` is not, unless `x` is known to be a setting."""
        scope = self._owner(name)
        values = [] if scope is None else self._assigned(scope).get(name.id, [])
        return not any(isinstance(n, (ast.Compare, ast.BinOp)) and not _is_identity_test(n) for n in values)

    def _static_arguments(self, site: CallSite) -> Iterator[ast.expr]:
        call, references = site.node, self._facts.value(site.node.func).references
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if site.name == "builtins.range" or (site.name.startswith(contracts.LINEN) and is_class_name(site.name)):
            yield from (*call.args, *keywords.values())
        elif call not in self._program.uses:
            yield from (value for name, value in keywords.items() if name in contracts.STATIC_KEYWORDS)
            if site.name.startswith(contracts.ARRAY_PREFIXES) or (site.receiver and not site.name and not references):
                positions = contracts.STATIC_POSITIONS.get(site.operation, ())
                yield from (arg for i, arg in enumerate(call.args, start=0 if site.name else 1) if i in positions)
        for cls in map(_unwrapped, references):
            if isinstance(cls, TextClass) and self._program.resolver.family(cls) == contracts.LINEN:
                fields = self._program.resolver.field_types(cls)
                given = dict(zip(fields, call.args, strict=False)) | keywords
                yield from (given[name] for name in fields if name in given and _names_setting(fields[name]))

    def _compared(self, node: ast.AST) -> set[ast.arg]:
        tests = [test for test in _tested(node) if isinstance(test, (ast.Compare, ast.BinOp, ast.Name))]
        return {origin for test in tests for origin in self._origins(test)}

    def _is_setting(self, parameter: ast.arg) -> bool:
        """Return whether the parameter is declared a count or a flag. Any other that is compared could be traced."""
        scope = self._program.scopes[parameter]
        default = defaults_of(scope.args).get(parameter.arg)
        has_default = isinstance(default, ast.Constant) and isinstance(default.value, (int, str))
        is_declared = has_default or _names_setting(parameter.annotation)
        return is_declared and parameter.arg not in self._assigned(scope)

    def _array_operands(self, node: ast.AST) -> Iterator[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            yield from (node.left, node.right)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
            yield node.value
        elif isinstance(node, ast.Call) and self._facts.value(node).only(ARRAYS):
            if any(isinstance(target, External) for target in self._facts.value(node.func).references):
                yield from node.args[:1]


_ARRAY_MEMBERS = contracts.ARRAY_METHODS | contracts.ARRAY_ATTRIBUTES | {"shape", "ndim"}


def _tested(node: ast.AST) -> list[ast.expr]:
    """Return the parts of `node` whose truth Python asks for."""
    if isinstance(node, ast.BoolOp):
        return node.values[:-1]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _atoms(node.operand)
    return _atoms(node.test) if isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert)) else []


def _atoms(test: ast.expr) -> list[ast.expr]:
    return [atom for part in test.values for atom in _atoms(part)] if isinstance(test, ast.BoolOp) else [test]


def _is_identity_test(node: ast.AST) -> bool:
    """Return whether `node` uses `is`. Such a test needs no value: `None` is an empty tree, and is never traced."""
    return isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot))


def _names_setting(annotation: ast.expr | None) -> bool:
    names = {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)} if annotation else set()
    return bool(names.intersection(_SETTINGS)) and not libraries.declared(annotation).holds(ARRAYS)


def _is_declared_array(parameter: ast.arg) -> bool:
    return libraries.declared(parameter.annotation).only(ARRAYS | Kind.NONE)


def _unwrapped(target: Any) -> Any:
    return _unwrapped(target.target) if hasattr(target, "target") else target
