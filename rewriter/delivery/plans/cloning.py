"""Builds the rewritten copies of functions. A copy keeps its real globals, and maps each callee to its copy."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Callable
from typing import Any

import torch

from rewriter import runtime
from rewriter.analysis.introspection import class_reads
from rewriter.analysis.live_resolver import closure_of, wrapped_function
from rewriter.delivery.plans.carried import inherited_replacement, replacement_for
from rewriter.delivery.plans.kernel_scopes import is_kernel_scope, skipped_while_idle
from rewriter.delivery.plans.plan import FunctionPlan, Plan, at_address, function_key
from rewriter.delivery.plans.settings import check_settings
from rewriter.sources.live import compile_definition

ORIGINAL, STOCK = "__rewritten_from__", "_rewriter_stock_class"
_REDIRECT, _INHERITED = "rewritten_callee", "inherited_method"
_STOCK_CLASS, _CHECK = "stock_class_of", "check_settings_"


class Cloner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._names = {key.rsplit(":", 2)[0] for key in plan.functions}
        self._clones: dict[types.FunctionType, types.FunctionType] = {}

    def _plan_for(self, function: types.FunctionType) -> FunctionPlan | None:
        is_named = function.__code__.co_qualname in self._names
        return self.plan.functions.get(function_key(function)) if is_named else None

    def replaces(self, function: Any) -> bool:
        if not isinstance(function, types.FunctionType):
            return False
        return self._plan_for(function) is not None or self.replaces(wrapped_function(function))

    def clone(self, function: Any) -> Any:
        """Return the rewritten copy of a function, or the function itself if the plan does not replace it."""
        if not self.replaces(function):
            return function
        if function not in self._clones:
            self._build(function)
        return self._clones[function]

    def _build(self, function: types.FunctionType) -> None:
        """Make the copy of a function, with a closure in which each callee is mapped to its own copy."""
        plan, inner = self._plan_for(function), wrapped_function(function)
        own = closure_of(function)
        named = plan.callees if plan else ()
        callees = {name: value for name, value in own.items() if name in named or value is function}
        callees |= {name: value for name, value in own.items() if inner is not None and value is inner}
        callees = {name: callee for name, callee in callees.items() if self.replaces(callee)}
        # Cells bind by position in the code object, so they are kept by name until that exists.
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells |= {name: types.CellType() for name in callees}
        cells |= {name: types.CellType() for name, value in own.items() if _memoizes(value, inner)}
        pairs: list[tuple[Any, Any]] = []
        decorators: list[Any] = []
        if plan is None:
            code = function.__code__.replace()  # Dynamo caches by code object.
        else:
            cells |= {plan.runtime: types.CellType(runtime), _REDIRECT: types.CellType(_redirection(pairs))}
            if "torch" not in function.__globals__:
                cells.setdefault("torch", types.CellType(torch))
            helpers = {_INHERITED: inherited_replacement, _STOCK_CLASS: _stock_class_of, _CHECK: check_settings}
            cells |= {name: types.CellType(helper) for name, helper in helpers.items()}
            code, decorators = _compiled(plan, function.__code__, tuple(cells))
        closure = tuple(cells[name] for name in code.co_freevars)
        clone = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
        clone.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(clone, function)
        vars(clone).pop("__wrapped__")
        vars(clone).update(vars(function))
        bare = clone
        for decorator in decorators[::-1]:
            clone = decorator(clone)
        if inner is not None and is_kernel_scope(function):
            clone = skipped_while_idle(clone, self.clone(inner))
        setattr(clone, ORIGINAL, function)
        self._clones[function] = clone
        for name, callee in callees.items():
            cells[name].cell_contents = self.clone(callee)
        for name in (n for n, value in own.items() if n in code.co_freevars and _memoizes(value, inner)):
            cells[name].cell_contents = _unless_traced(own[name], self.clone(inner))
        if inner is not None:
            bare.__wrapped__ = self.clone(inner)  # type: ignore[attr-defined]
        targets = [at_address(address) for address in (plan.targets if plan else ())]
        targets += [function.__globals__.get(name) for name in named if name not in own]
        pairs += [(target, self.clone(target)) for target in targets if self.replaces(target)]


def _memoizes(value: Any, function: Any) -> bool:
    return isinstance(value, functools._lru_cache_wrapper) and value.__wrapped__ is function


def _unless_traced(cached: Any, clone: Any) -> Callable[..., Any]:
    """Bypass a wrapper's `lru_cache` while tracing: it calls the original, and must not keep a tracer's tensors."""
    return lambda *args, **kwargs: (clone if runtime.is_tracing() else cached)(*args, **kwargs)


def _redirection(pairs: list[tuple[Any, Any]]) -> Callable[[Any], Any]:
    return lambda callee: replacement_for(callee, pairs)


def _stock_class_of(cls: Any) -> Any:
    if cls is type:  # As in `map(type, layers)`.
        return lambda instance: _stock_class_of(type(instance))
    stock = getattr(cls, STOCK, None)
    return stock if stock is not None and cls.__mro__[1] is stock else cls


class _Wrapping(ast.NodeTransformer):
    """Passes the value of each of some expressions through a function."""

    def __init__(self, helpers: dict[ast.expr, str]) -> None:
        self.helpers = helpers

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        if node not in self.helpers:
            return node
        call = ast.Call(ast.Name(self.helpers[node], ast.Load()), [node], [])
        return ast.fix_missing_locations(ast.copy_location(call, node))


def _add_helpers(plan: FunctionPlan, node: ast.FunctionDef, free: tuple[str, ...]) -> None:
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)]
    helpers: dict[ast.expr, str] = {
        name: _REDIRECT for name in names if name.id in plan.callees and name.id not in free
    }
    helpers |= {read: _STOCK_CLASS for read, _ in class_reads(node) if plan.asks_for_class}
    node.body = [_Wrapping(helpers).visit(statement) for statement in node.body]
    if plan.checks_settings:
        receiver = ast.Name([*node.args.posonlyargs, *node.args.args][0].arg, ast.Load())
        check = ast.Expr(ast.Call(ast.Name(_CHECK, ast.Load()), [receiver], []))
        node.body.insert(0, ast.fix_missing_locations(ast.copy_location(check, node.body[0])))


def _redirected(callee: ast.expr, function: ast.FunctionDef) -> ast.expr:
    redirect = ast.Name(_REDIRECT, ast.Load())
    match callee:
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super"), args=given), attr=name):
            own = given or [ast.Name("__class__", ast.Load()), ast.Name(function.args.args[0].arg, ast.Load())]
            call = ast.Call(ast.Name(_INHERITED, ast.Load()), [redirect, *own, ast.Constant(name)], [])
        case _:
            call = ast.Call(redirect, [callee], [])
    return ast.fix_missing_locations(ast.copy_location(call, callee))


def _compiled(plan: FunctionPlan, like: types.CodeType, free: tuple[str, ...]) -> tuple[types.CodeType, list[Any]]:
    """Return the code, and the decorators that rules added. The original's decorators never run again."""
    path = plan.file_name(like.co_qualname)
    linecache.cache[path] = (len(plan.text), None, [line + "\n" for line in plan.text.split("\n")], path)
    tree = ast.parse(plan.text)
    node = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    callees = plan.redirected(node)
    for call in [call for call in ast.walk(node) if isinstance(call, ast.Call)]:
        call.func, *call.args = (_redirected(e, node) if e in callees else e for e in (call.func, *call.args))
    _add_helpers(plan, node, free)
    added = [d for d in node.decorator_list if ast.unparse(d).startswith(f"{plan.runtime}.")]
    decorators = [eval(compile(ast.Expression(d), path, "eval"), {plan.runtime: runtime}) for d in added]
    return compile_definition(node, like, free, path), decorators
