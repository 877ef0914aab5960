"""The interpreter, taught jax's transforms and Flax's modules."""

from __future__ import annotations

import ast
import dataclasses
from typing import TYPE_CHECKING, Any

from rewriter.analysis.contracts import READERS
from rewriter.analysis.facts import CallSite
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.references import External, Instance, Nested
from rewriter.analysis.statements import Interpreter
from rewriter.analysis.syntax import callee_of, is_name
from rewriter.analysis.text_resolver import TextClass
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    SHAPE,
    STATIC,
    UNKNOWN,
    UNSURE,
    Kind,
    Value,
    join,
    join_all,
    reference,
)
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Applied, Configured, Partial, Site, Transformed
from rewriter.jax_source.resolver import is_class_name, is_module_class
from rewriter.sources.module import flat_statements

if TYPE_CHECKING:
    from rewriter.jax_source.program import JaxProgram

ARRAY = Value(Kind.TENSOR, fed=True)
VARIABLE = External(f"{contracts.LINEN}Variable", built=True)
MAX_WRAPPERS = 6
_JAX = frozenset(["jax"])


class JaxInterpreter(Interpreter):
    program: JaxProgram

    # Definitions

    def _body(self, node: ast.FunctionDef | ast.Lambda, arguments: dict[str, Value]) -> Value:
        return super()._body(node, {name: self.program.seeded(node, name, v) for name, v in arguments.items()})

    def _is_top_level(self) -> bool:
        return self.unit.source is self.program.top and len(self._running) == 1

    def _FunctionDef(self, node: ast.FunctionDef) -> bool:
        if self._is_top_level():
            self.bind(node.name, self.program.resolver.definition(self.unit.source.module, node))
        else:
            super()._FunctionDef(node)
        self._decorate(node, Nested(node))
        return True

    def _ClassDef(self, node: ast.ClassDef) -> bool:
        cls = TextClass(self.unit.source.module, node)
        self.bind(node.name, reference(cls))
        self._decorate(node, cls)
        methods = {s.name: reference(Nested(s)) for s in node.body if isinstance(s, ast.FunctionDef)}
        for statement in flat_statements(node.body):
            if isinstance(statement, ast.FunctionDef):
                self._decorate(statement, Nested(statement))
            elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
                self.statement = statement
                with self.along(dataclasses.replace(self.path, variables=self.path.variables | methods)):
                    self._class_attribute(cls, assigned_names([statement]), self.evaluate(statement.value))
        return True

    def _class_attribute(self, cls: TextClass, names: list[str], value: Value) -> None:
        resolver = self.program.resolver
        for found in (target for target in value.references if isinstance(target, Transformed)):
            source = cls.module.functions.get(getattr(found.target, "node", None))  # type: ignore[arg-type]
            if source is not None:  # `step = nn.remat(_step)` is a decorator, written out.
                self.program.decorators.add(found.site)
                value = reference(resolver.function(source, resolver.instance(cls)))
            self.program.stored[resolver.instance(cls)] |= dict.fromkeys(names, value)

    def _decorate(self, node: ast.FunctionDef | ast.ClassDef, target: Any) -> None:
        for decorator in node.decorator_list[::-1]:
            for found in self.evaluate(decorator).references:
                if (site := self._site(found, decorator, None)) is not None:
                    self.program.apply_transform(site, target, is_decorator=True)
                    target = Transformed(site, target)

    @staticmethod
    def _site(target: Any, function: ast.expr, call: ast.Call | None) -> Site | None:
        if isinstance(target, External) and target.name in contracts.TRANSFORMS:
            return Site(contracts.TRANSFORMS[target.name], function, call)
        return target.site if isinstance(target, Configured) else None

    # Code that no tracer runs

    def _With(self, node: ast.With) -> bool:
        functions = [callee_of(item.context_expr) for item in node.items]
        names = {getattr(r, "name", "") for function in functions for r in self.evaluate(function).references}
        return self._run_unless_traced(super()._With, node, bool(names & contracts.EAGER_CONTEXTS))

    def _Try(self, node: ast.Try) -> bool:
        caught = "".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
        return self._run_unless_traced(super()._Try, node, any(word in caught for word in contracts.TRACER_ERRORS))

    def _run_unless_traced(self, run: Any, node: ast.stmt, is_eager: bool) -> bool:
        if not is_eager:
            return run(node)
        outside = self.path.excluded
        self.path = dataclasses.replace(self.path, excluded=outside | _JAX)
        goes_on = run(node)
        self.path = dataclasses.replace(self.path, excluded=outside)
        return goes_on

    def _Compare(self, node: ast.Compare) -> Value:
        value = super()._Compare(node)
        asks_type = isinstance(node.left, ast.Call) and is_name(node.left.func, "type")
        if not asks_type or not _names_tracer(node.comparators[0]):
            return value
        is_same = isinstance(node.ops[0], (ast.Is, ast.Eq))
        return STATIC.but(true_under=_JAX) if is_same else STATIC.but(false_under=_JAX)

    # Attributes and calls

    def attribute(self, node: ast.expr, owner_node: ast.expr, owner: Value, name: str) -> Value | None:
        if owner.may_be(ARRAYS) and name in (*contracts.ARRAY_ATTRIBUTES, "size"):
            return SHAPE if name == "size" else ARRAY
        if name == "value" and any(target == VARIABLE or _is_nnx(target) for target in owner.references):
            return ARRAY
        built = [target for target in owner.references if isinstance(target, External) and target.built]
        if built and name in ("apply", "init") and self.program.resolver.family(built[0]) == contracts.LINEN:
            return reference(Applied(built[0]))
        return UNKNOWN if built else super().attribute(node, owner_node, owner, name)

    def element(self, container: Value, key: Value | None = None) -> Value:
        return ARRAY if any(map(_is_nnx, container.references)) else super().element(container, key)

    def _special(self, site: CallSite) -> Value | None:
        """Return the result of a call that applies a transform, tests for a tracer, or is one of Flax's methods."""
        callee, node = self.facts.value(site.node.func), site.node
        self.program.note_call(site, callee)
        if site.name == "builtins.isinstance" and node.args[1:] and _names_tracer(node.args[1]):
            return STATIC.but(true_under=_JAX)
        if site.name in contracts.PARTIALS and site.args:
            configured = [self._site(target, node.args[0], node) for target in site.args[0].references]
            if any(configured):
                return join_all(reference(Configured(found)) for found in configured if found)
            return _wrapped(site.args[0], lambda target: Partial(target, node))
        for found in filter(None, (self._site(target, node.func, node) for target in callee.references)):
            if not site.args:
                return reference(Configured(found))
            for target in site.args[0].references or [None]:
                self.program.apply_transform(found, target, is_decorator=False)
            return _wrapped(site.args[0], lambda target, found=found: Transformed(found, target))
        owners = site.receiver.references if site.receiver is not None and not site.name else ()
        if any(isinstance(owner, Instance) and self.program.resolver.family(owner) for owner in owners):
            if not callee.references and site.operation in contracts.MODULE_FACTS:
                return STATIC
            if not callee.references and site.operation in ("param", "variable", "get_variable", contracts.DRAWS):
                return reference(VARIABLE) if site.operation == "variable" else ARRAY
        return super()._special(site)

    def _unread(self, site: CallSite) -> Value:
        if site.receiver is None or not site.receiver.may_be(ARRAYS | UNSURE) or site.operation in READERS:
            return super()._unread(site)
        match site.node.func:
            case ast.Attribute(ast.Subscript(ast.Attribute(attr="at"))) if site.operation in contracts.UPDATES:
                return ARRAY
        # What is traced may be a tree of arrays, with the methods of a dictionary.
        return ARRAY if site.operation in contracts.ARRAY_METHODS else UNKNOWN

    def _call_reference(self, target: Any, site: CallSite) -> Value | None:
        if isinstance(target, Transformed):
            return self._call_transformed(target, site)
        if isinstance(target, Partial):
            given = [self.facts.value(arg) for arg in target.call.args[1:]]
            keywords = {k.arg: self.facts.value(k.value) for k in target.call.keywords if k.arg} | site.keywords
            inner = dataclasses.replace(site, args=(*given, *site.args), keywords=keywords)
            return self._call_reference(target.target, inner)
        if isinstance(target, Applied):
            keywords = {name: value for name, value in site.keywords.items() if name not in contracts.APPLY_KEYWORDS}
            if "method" not in site.keywords:
                self._call_reference(target.module, dataclasses.replace(site, args=site.args[1:], keywords=keywords))
            return ARRAY
        if isinstance(target, External):
            return _library_result(target, site) or super()._call_reference(target, site)
        return UNKNOWN if target is None or isinstance(target, Configured) else super()._call_reference(target, site)

    def _call_transformed(self, target: Transformed, site: CallSite) -> Value | None:
        result = self._call_reference(target.target, site) or UNKNOWN
        if is_class(target.target):
            return _wrapped(result, lambda instance: Transformed(target.site, instance))
        return ARRAY if target.site.transform.differentiates or not result.holds(ARRAYS) else result


def is_class(target: Any) -> bool:
    if isinstance(target, (Transformed, Partial)):
        return is_class(target.target)
    is_external = isinstance(target, External) and not target.built and is_class_name(target.name)
    return is_external or isinstance(target, TextClass)


def _names_tracer(node: ast.expr) -> bool:
    return ast.unparse(node).endswith(contracts.TRACER)


def _is_nnx(target: Any) -> bool:
    return isinstance(target, External) and target.built and target.name.startswith(contracts.NNX)


def _wrapped(value: Value, wrap: Any) -> Value:
    """Wrap each function that `value` may be, up to a depth: one wrapped in a loop would grow without end."""
    return join_all(reference(t if _depth(t) >= MAX_WRAPPERS else wrap(t)) for t in value.references or [None])


def _depth(target: Any) -> int:
    return 1 + _depth(target.target) if isinstance(target, (Transformed, Partial)) else 0


def _library_result(target: External, site: CallSite) -> Value | None:
    name, operation = target.name, target.name.rpartition(".")[2]
    if name.startswith("numpy.") and not any(value.holds(DATA) for value in site.inputs):
        return STATIC
    if name.partition(".")[0] not in contracts.PACKAGES:
        return None
    if target.built:
        return ARRAY if any(is_module_class(name, family) for family in contracts.ENTRIES) else UNKNOWN
    if name in contracts.CHOOSERS:
        return join_all(site.args[1:])
    if operation in contracts.STATIC_FUNCTIONS or name.startswith(contracts.STATIC_PREFIXES):
        return STATIC
    if is_class_name(name) and any(is_module_class(name, family) for family in contracts.ENTRIES):
        return reference(External(name, built=True))
    if name in contracts.TREE_MAPS:
        return join(ARRAY, UNKNOWN) if any(tree.holds(DATA) for tree in site.args[1:]) else UNKNOWN
    return ARRAY if name.startswith(contracts.ARRAY_PREFIXES) else UNKNOWN
