"""Evaluates calls: into functions whose source is read, and by contract for the rest."""

from __future__ import annotations

import ast
import dataclasses

from rewriter.analysis import contracts, data_dependence, libraries
from rewriter.analysis.attribute_writes import WriteEvaluator
from rewriter.analysis.facts import Callee, CallSite, Store
from rewriter.analysis.layers import entry_method, layer_call
from rewriter.analysis.references import External, Function, Instance, Nested, Route
from rewriter.analysis.signatures import bind_arguments, name_patterns
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    HOST,
    NO_MARK,
    NONE,
    NOTHING,
    SHAPE,
    STATIC,
    UNKNOWN,
    UNSURE,
    Kind,
    Mark,
    Value,
    constant,
    container_of,
    join_all,
    map_parts,
    tuple_of,
)


def _as_new_tensors(value: Value) -> Value:
    """Return what a control flow operator gives for the results of its functions: new tensors."""
    if value.parts():
        return map_parts(value.but(storage=frozenset()), _as_new_tensors)
    return Value(value.kind & ARRAYS or Kind.TENSOR, fed=True, marks=value.marks & Mark.MASK)


class CallEvaluator(WriteEvaluator):
    is_in_long_loop = False

    def run_nested(self, node: ast.FunctionDef | ast.Lambda, arguments: dict[str, Value]) -> Value:
        raise NotImplementedError

    def _Call(self, node: ast.Call) -> Value:
        callee = self.evaluate(node.func)
        args = [self.evaluate(arg) for arg in node.args]
        if attribute_of(node.func) in contracts.SIZE_ARGUMENTS:  # Each size of a list counts by itself.
            args = [self._itemized(arg) or value for arg, value in zip(node.args, args, strict=True)]
        keywords = {keyword.arg or "**": self.evaluate(keyword.value) for keyword in node.keywords}
        is_open = any(isinstance(arg, ast.Starred) for arg in node.args) or "**" in keywords
        owner = self.facts.values.get(node.func.value) if isinstance(node.func, ast.Attribute) else None
        site = CallSite(node, self.facts.external(node.func), owner, tuple(args), keywords, is_open)
        self.facts.calls[node] = site
        if not callee.kind:
            return NOTHING
        return self._special(site) or self._invoke(callee, site)

    def _itemized(self, node: ast.expr) -> Value | None:
        """Return a list that is written out as a tuple, which keeps its items apart."""
        if isinstance(node, ast.List) and not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple_of(map(self.facts.value, node.elts))
        return None

    def _invoke(self, callee: Value, site: CallSite) -> Value:
        owner, args = site.receiver, site.args
        found = [self._call_reference(target, site) for target in callee.references]
        results = [result for result in found if result is not None]
        if not results or (callee.may_be(UNSURE) and owner is not None and owner.may_be(ARRAYS)):
            results.append(self._unread(site))
        result = join_all(results)
        if (layer := layer_call(self.program.resolver, callee)) is not None and layer.aliases and args:
            result = result.but(storage=result.storage | args[0].storage)
        return result

    def _checkpoint(self, site: CallSite) -> Value | None:
        """Follow `checkpoint(function, *args)` as the call `function(*args)`."""
        node = site.node
        keywords = [keyword for keyword in node.keywords if keyword.arg not in contracts.CHECKPOINT_OPTIONS]
        inner = ast.copy_location(ast.Call(node.args[0], node.args[1:], keywords), node)
        return self._Call(self.facts.forwarded.setdefault(node, inner))

    def _mapped(self, site: CallSite) -> Value | None:
        """Follow `map(function, items)` and `filter(function, items)` as the call `function(items[0])`."""
        (function, *iterables), callee = site.node.args, site.args[0]
        if site.open_ended or not any(isinstance(r, (Function, Nested, Instance)) for r in callee.references):
            return None
        firsts: list[ast.expr] = [ast.Subscript(items, ast.Constant(0), ast.Load()) for items in iterables]
        inner = ast.fix_missing_locations(ast.copy_location(ast.Call(function, firsts, []), site.node))
        inner, items = self.facts.forwarded.setdefault(site.node, inner), tuple(map(self.element, site.args[1:]))
        self.facts.values.update(zip(inner.args, items, strict=True))
        owner = self.facts.values.get(function.value) if isinstance(function, ast.Attribute) else None
        self.facts.calls[inner] = CallSite(inner, "", owner, items, {}, False)
        result = self.facts.values[inner] = self._invoke(callee, self.facts.calls[inner])
        return container_of(result) if site.operation == "map" else None

    def _constructed(self, target: object, site: CallSite) -> Value | None:
        """Call a class. The fields of a record hold what its arguments do."""
        result, fields = self.program.resolver.construct(target), self.program.resolver.fields(target)
        if result is None or self.program.is_constructing:
            return result
        given = dict(zip(fields, site.args, strict=False)) | site.keywords
        for instance in result.references:
            for name in (name for name in fields if given.get(name, NONE).holds(ARRAYS)):
                self.program.store(self.unit, instance, Store(site.node, site.node, name, given[name], False, False))
        return result

    def _unread(self, site: CallSite) -> Value:
        """Return the result of a callee whose source is not read."""
        if site.receiver is None:
            return UNKNOWN.but(fed=any(value.is_fed() for value in site.inputs))
        return libraries.method_result(site, site.receiver)

    def _call_reference(self, target: object, site: CallSite) -> Value | None:
        if isinstance(target, External):
            own = dataclasses.replace(site, name=target.name)
            if target.built:
                return libraries.tensor_result(own)
            return libraries.external_result(own)
        if isinstance(target, Nested):
            if target.node not in self.nested:
                return UNKNOWN
            return self.run_nested(target.node, bind_arguments(target.node.args, site, None))
        if isinstance(target, Function) and self.path.excluded == contracts.TRACERS:
            return UNKNOWN
        if isinstance(target, Function):
            func = site.node.func
            by_name = isinstance(func, ast.Name) and func.id not in self.path.variables and target.receiver is None
            by_name = by_name and site.node not in self.facts.forwarded.values()
            return self._follow(site.node, target, site, "name" if by_name else "indirect")
        if isinstance(target, Instance):
            return self._call_method(target, entry_method(self.program.resolver, target), site)
        return self._constructed(target, site)

    def _call_method(self, target: Instance, name: str, site: CallSite) -> Value:
        method = self.program.attribute(self.unit, target, name)
        results = [self._call_reference(part, site) for part in (method or NOTHING).references]
        return join_all(result or UNKNOWN for result in results) if results else UNKNOWN

    def _follow(self, node: ast.AST, function: Function, site: CallSite | None, route: Route) -> Value:
        self.facts.callees.setdefault(node, set()).add(Callee(function, "dispatch" if function.dispatched else route))
        result = self.program.call(self.unit, function, site, self._excluded_from_callee())
        if site is not None and not site.args and not site.keywords:
            # With no tensor to look at, a guard cannot see the tracers that show only in tensors.
            result = result.but(true_under=result.true_under - {"jax", "fx"})
        return result

    def _excluded_from_callee(self) -> frozenset[str]:
        """Return the tracers that guards keep away from the function that is called here.

        A guard that only skips an assignment may be removed, so it does not count for what the assignment calls.
        """
        skips = [b for b in self.branches if not b.orelse and self.facts.value(b.test).false_under & {"compile"}]
        is_result = isinstance(self.statement, (ast.Assign, ast.AugAssign))
        return self.unit.excluded if skips and is_result else self.path.excluded

    def call_property(self, node: ast.AST, function: Function) -> Value:
        return self._follow(node, function, None, "dispatch")

    def call_setters(self, node: ast.Attribute, owner: Value, name: str, value: Value) -> bool:
        """Follow an assignment into the setter of a property. Return whether there is one."""
        instances = [t for t in owner.references if isinstance(t, Instance) and not self.program.is_constructing]
        members = join_all(self.program.resolver.attribute(target, name) or NOTHING for target in instances)
        setters = [member.setter for member in members.references if isinstance(member, Function) and member.setter]
        site = CallSite(ast.Call(node, [], []), "", None, (value,), {}, False)
        for setter in setters:
            self._follow(node, setter, site, "dispatch")
        return bool(setters)

    def call_value(self, callee: Value, site: CallSite, args: tuple[Value, ...]) -> Value:
        """Call a nested function or a lambda that was passed to the call at `site`."""
        inner = CallSite(site.node, "", None, args, {}, False)
        nested = [target for target in callee.references if isinstance(target, Nested)]
        return join_all(self._call_reference(target, inner) or UNKNOWN for target in nested) if nested else UNKNOWN

    # Calls that the interpreter evaluates itself

    def _special(self, site: CallSite) -> Value | None:
        """Evaluate a call that runs the functions it is given, or changes a variable. Return `None` for any other."""
        package, _, operation = site.name.rpartition(".")
        if site.name == contracts.EXPORTING and self.program.only_exports:
            return STATIC.but(true_under=contracts.COMPILING, false_under=contracts.EAGER)
        if attribute_of(site.node.func) == "__call__" and ast.unparse(site.node.func) == "super().__call__":
            modules = [target for target in self.unit.receivers() if target.is_module]
            if modules and not any(isinstance(r, Function) for r in self.facts.value(site.node.func).references):
                return join_all(self._call_method(module, "forward", site) for module in modules)
        if site.name == "torch.cond" and len(site.args) > 2:
            return self._cond(site)
        if site.name == "torch.while_loop" and len(site.args) == 3:
            self.call_value(site.args[0], site, site.args[2].parts())
            return _as_new_tensors(self.call_value(site.args[1], site, site.args[2].parts()))
        if site.name == contracts.CHECKPOINT and site.args and not isinstance(site.node.args[0], ast.Starred):
            return self._checkpoint(site)
        if site.name in contracts.MAPS and len(site.args) > 1:
            return self._mapped(site)
        if site.name in contracts.DICTIONARIES and site.keywords and "**" not in site.keywords:
            return None
        if package == "builtins":
            return self._builtin(operation, site) if site.args else None
        if site.name == contracts.GROUPING and site.args:
            return self._groupby(site)
        if site.receiver is None or site.name or not isinstance(site.node.func, ast.Attribute):
            return None
        owner_node, receiver = site.node.func.value, site.receiver
        if site.operation == "register_buffer" and site.args:
            value = site.args[1] if len(site.args) > 1 else site.keywords.get("tensor", UNKNOWN)
            for name in name_patterns(site.node.args[0], site.args[0]):
                self.store(site.node, owner_node, name, value)
            return NONE
        if receiver.may_be(Kind.CONTAINER) and not receiver.may_be(DATA):
            return self._container_method(site, owner_node, receiver)
        return None

    def _arm_results(self, site: CallSite) -> tuple[Value, Value]:
        """Run both arms of a call whose arguments are those of `torch.cond`."""
        operands = site.args[3].parts() if len(site.args) > 3 else ()
        return self.call_value(site.args[1], site, operands), self.call_value(site.args[2], site, operands)

    def _cond(self, site: CallSite) -> Value | None:
        results = join_all(self._arm_results(site))
        return _as_new_tensors(results) if results.holds(ARRAYS | Kind.INPUT) else None

    def _groupby(self, site: CallSite) -> Value | None:
        item = self.element(site.args[0])
        key = site.args[1] if len(site.args) > 1 else site.keywords.get("key")
        found = item if key is None else self.call_value(key, site, (item,))
        return data_dependence.groups_of(item, found) if item.holds(Kind.HOST) else None

    def _container_method(self, site: CallSite, owner_node: ast.expr, receiver: Value) -> Value | None:
        operation = site.operation
        if operation in ("append", "insert", "add", "extend", "update") and site.args:
            added = self.element(site.args[-1]) if operation in ("extend", "update") else site.args[-1]
            marks = site.args[-1].marks & data_dependence.UNBOUNDED_LENGTH if operation == "extend" else NO_MARK
            if self.path.decided and operation == "append":
                marks = data_dependence.UNBOUNDED_LENGTH if self.is_in_long_loop else Mark.UNEVEN
            self.grow(owner_node, added, marks)
            return NONE
        if operation in ("get", "pop", "setdefault") or (operation.startswith("get_") and self._is_table(receiver)):
            found = self.element(receiver, site.args[0] if site.args else UNKNOWN)
            defaults = (NONE,) if operation == "get" and len(site.args) < 2 else site.args[1:]
            return join_all([found, *defaults])
        if operation == "items":
            return container_of(tuple_of([STATIC, self.element(receiver, UNKNOWN)]))
        if operation in ("values", "copy"):
            return container_of(self.element(receiver, UNKNOWN))
        return None

    def _is_table(self, container: Value) -> bool:
        """Return whether it is a registry of functions, which may have getters of its own."""
        return any(isinstance(target, Function) for target in self.element(container, UNKNOWN).references)

    def grow(self, container_node: ast.expr, added: Value, marks: Mark = NO_MARK) -> None:
        """Note a new item in a container."""
        container = self.facts.value(container_node)
        grown = container.but(items=None, head=(), element=container_of(join_all([*container.parts(), added])).element)
        grown = data_dependence.marked(grown, marks)
        if isinstance(container_node, ast.Name) and container_node.id in self.path.variables:
            self.bind(container_node.id, grown)
        elif isinstance(container_node, ast.Attribute) and self.program.is_constructing:
            self.store(container_node, container_node.value, container_node.attr, grown)

    def _builtin(self, operation: str, site: CallSite) -> Value | None:
        first, nodes = site.args[0], site.node.args
        if operation in ("getattr", "hasattr", "setattr") and len(site.args) > 1:
            return self._reflection(operation, site)
        if operation == "isinstance" and len(nodes) == 2:
            guard = contracts.GUARD_TYPES.get(attribute_of(nodes[1]) or name_of(nodes[1]))
            return STATIC if guard is None else STATIC.but(true_under=guard, false_under=contracts.EAGER)
        if operation == "len":
            return SHAPE if first.may_be(ARRAYS | UNSURE) else STATIC
        if operation == "sorted" and "key" in site.keywords:
            self.call_value(site.keywords["key"], site, (self.element(first),))
        if operation == "iter" and first.may_be(ARRAYS | Kind.CONTAINER):
            return data_dependence.marked(container_of(self.element(first)), Mark.ITERATOR)
        if operation in ("list", "tuple", "reversed", "sorted", "set", "iter", "dict"):
            return container_of(self.element(first))
        if operation == "enumerate":
            return container_of(tuple_of([STATIC, self.element(first)]))
        if operation == "zip":
            return container_of(tuple_of(self.element(arg) for arg in site.args))
        if operation == "range":
            return container_of(HOST if any(arg.may_be(DATA) for arg in site.args) else STATIC)
        if operation == "sum" and len(site.args) == 2 and site.args[1].only(Kind.CONTAINER):
            return container_of(join_all([*self.element(first).parts(), *site.args[1].parts()]))
        if operation == "next":
            return join_all([self.element(first), *site.args[1:]])
        if operation in ("max", "min", "sum", "any", "all") and len(site.args) == 1:
            element = self.element(first)
            if "key" in site.keywords:
                self.call_value(site.keywords["key"], site, (element,))
                return element
            result = libraries.combined(element)
            return HOST if operation in ("any", "all") and result.may_be(DATA) else result
        return None

    def _reflection(self, operation: str, site: CallSite) -> Value:
        """Evaluate `getattr`, `hasattr` or `setattr`."""
        owner_node, owner = site.node.args[0], site.args[0]
        names = name_patterns(site.node.args[1], site.args[1])
        if operation == "setattr":
            for name in names:
                self.store(site.node, owner_node, name, site.args[-1])
            return NONE
        found = [self.attribute(site.node, owner_node, owner, name) for name in names]
        is_exact = self.program.resolver.is_live and owner.only(Kind.STATIC) and bool(owner.references)
        may_be_missing = any(value is None or value.may_be(Kind.UNBOUND) or not is_exact for value in found)
        if operation == "hasattr":
            if is_exact and all(value is None for value in found):
                return constant(False)
            return STATIC if may_be_missing else constant(True)
        value = join_all(value for value in found if value is not None)
        value = value.but(kind=value.kind & ~Kind.UNBOUND)
        if may_be_missing and len(site.args) > 2:
            return join_all([value, *site.args[2:]])
        return value if value.kind else UNKNOWN
