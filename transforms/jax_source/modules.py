"""How code that is to be traced on its own uses the variables of a Flax module."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeGuard

from rewriter.analysis.liveness import assigned_names, local_names, read_names, root_name
from rewriter.analysis.references import Function, Nested
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.engine.code import statements
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import body_of
from rewriter.jax_source.interpreter import VARIABLE, is_class
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.exits import is_in_loop
from rewriter.transforms.jax_source.arms import UnlowerableInJax, called_from
from rewriter.transforms.jax_source.hazards import writes_in

BEFORE = "Create it above, once."
_ALWAYS_EVALUATING = (
    ast.Call
    | ast.keyword
    | ast.BinOp
    | ast.UnaryOp
    | ast.Tuple
    | ast.Subscript
    | ast.Assign
    | ast.AugAssign
    | ast.Return
)


@dataclasses.dataclass
class ModuleUse:
    family: str = ""
    """Empty where no module is used."""
    receiver: str = ""
    captured: list[str] = dataclasses.field(default_factory=list)
    """The local variables that hold submodules or Flax variables."""
    calls: list[ast.Call] = dataclasses.field(default_factory=list)
    hoisted: list[Any] = dataclasses.field(default_factory=list)
    """Statements that build, beforehand, the submodules that the code built inline."""
    replacing: dict[Any, Any] = dataclasses.field(default_factory=dict)
    writes: bool = False
    """Whether code that is read here writes a variable."""
    layers: set[str] = dataclasses.field(default_factory=set)
    """Flax's own layers that it may call, at any depth, and `make_rng`."""

    @property
    def creates_variables(self) -> bool:
        """Return whether `init` may create variables in the code, as linen's submodules do on their first call."""
        return self.family == contracts.LINEN and bool(self.calls)


def module_use(subject: JaxSubject, at: ast.AST, arms: Sequence[Sequence[Any]]) -> ModuleUse:
    """Return how `arms` use the Flax module in whose method they stand. Raise where Flax cannot trace that."""
    program = subject.program
    nodes = [node for arm in arms for node in arm]
    inside = [inner for node in nodes for inner in ast.walk(node)]
    calls = [node for node in inside if isinstance(node, ast.Call)]
    if any(
        program.resolver.family(t) == contracts.TRAX for call in calls for t in subject.value(call.func).references
    ):
        raise UnlowerableInJax("calls a Trax layer, which stores its state on itself", "Use `tl.Cond`.")
    if not (family := program.family_at(at)) or family == contracts.TRAX:
        return ModuleUse()
    method = next(
        s for s in subject.ancestors(at) if s in program.module.functions and program.module.functions[s].owner
    )
    use = ModuleUse(family, method.args.args[0].arg if method.args.args else "")
    names = {node.id: node for node in inside if isinstance(node, ast.Name) and node.id in local_names(method)}
    use.captured = [n for n, node in names.items() if n != use.receiver and _is_scoped(subject, node)]
    use.captured = [name for name in use.captured if name not in assigned_names(nodes)]
    use.calls = [call for call in calls if _runs_module(subject, call, use)]
    reads = any(attribute_of(node) == "value" for node in inside)
    bodies = [*nodes, *(node for function in called_from(subject, nodes) for node in body_of(function))]
    use.writes = any(write.is_to_variable for write in writes_in(program.all_facts, bodies))
    if not (use.calls or use.captured or reads or use.writes):
        return ModuleUse()
    use.layers = _layers_in(subject, bodies)
    use.writes |= bool(use.layers & (contracts.WRITES_VARIABLE - contracts.MAKES_VARIABLE))
    if family == contracts.LINEN:
        _require_no_creation(subject, calls, use.receiver)
        _hoist(subject, at, arms, use, method)
        _require_own_keys(subject, at, use, method)
    return use


def _is_scoped(subject: JaxSubject, node: ast.expr) -> bool:
    targets = subject.value(node).references
    return any(t == VARIABLE or (subject.program.resolver.family(t) and not is_class(t)) for t in targets)


def _builds(node: Any, subject: JaxSubject) -> TypeGuard[ast.Call]:
    targets = subject.program.all_facts.value(node.func).references if isinstance(node, ast.Call) else ()
    return any(is_class(t) and subject.program.resolver.family(t) == contracts.LINEN for t in targets)


def _runs_module(subject: JaxSubject, call: ast.Call, use: ModuleUse) -> bool:
    if attribute_of(call.func) in contracts.MODULE_FACTS:
        return False
    modules = (use.receiver, *use.captured)
    is_handed = any(name_of(argument) in modules for argument in call.args)
    return is_handed or _is_scoped(subject, call.func) or root_name(call.func) in modules


def _layers_in(subject: JaxSubject, nodes: Sequence[ast.AST]) -> set[str]:
    facts = subject.program.all_facts
    calls = [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    names = {getattr(t, "name", "") for call in calls for t in facts.value(call.func).references}
    return {name.rpartition(".")[2] for name in names} | {attribute_of(call.func) for call in calls}


def _require_no_creation(subject: JaxSubject, calls: list[ast.Call], receiver: str, depth: int = 0) -> None:
    """Raise if the calls create a variable or a submodule: Flax names and seeds those in the order of creation."""
    facts = subject.program.all_facts
    for call in calls:
        owner = name_of(call.func.value) if isinstance(call.func, (ast.Attribute, ast.Subscript)) else ""
        if (owner == receiver and attribute_of(call.func) in contracts.MAKES_VARIABLE) or (
            depth and _builds(call, subject)
        ):
            raise UnlowerableInJax(f"creates a variable or a submodule with `{ast.unparse(call.func)}`", BEFORE)
        is_plain = any(
            isinstance(t, Nested) or isinstance(t, Function) and owner in ("", receiver)
            for t in facts.value(call.func).references
        )
        if is_plain and depth < 4:
            _require_no_creation(subject, subject.reach.calls_in(subject.reach.callees([call])), receiver, depth + 1)


def _hoist(subject: JaxSubject, at: ast.AST, arms: Sequence[Sequence[Any]], use: ModuleUse, method: Any) -> None:
    """Build the submodules of both sides beforehand, under the names that Flax gave them."""
    variables: dict[tuple[str, str], str] = {}
    built: dict[tuple[str, str], str] = {}
    counts: list[dict[str, int]] = []
    for arm in arms:
        counts.append({})
        for call in sorted((n for s in arm for n in ast.walk(s) if _builds(n, subject)), key=_position):
            cls, name = ast.unparse(call.func), next((k.value for k in call.keywords if k.arg == "name"), None)
            if isinstance(at, ast.While) or not _is_movable(subject, call, at, arm):
                raise UnlowerableInJax(f"builds `{cls}` from its own variables, or repeatedly", BEFORE)
            counts[-1][cls] = counts[-1].get(cls, 0) + (name is None)
            key = ("", ast.unparse(name)) if name else (cls, str(counts[-1][cls]))
            if key not in variables:
                variables[key], built[key] = subject.fresh_at(at, _variable_name(cls, name)), ast.dump(call)
                use.hoisted.append(statements("{name} = {call}", name=variables[key], call=call))
            elif built[key] != ast.dump(call):
                raise UnlowerableInJax(f"builds two different `{cls}` that Flax names alike", "Give each a `name`.")
            use.replacing[call] = variables[key]
    use.captured += variables.values()
    uneven = {cls for cls in {*counts[0], *counts[-1]} if counts[0].get(cls, 0) != counts[-1].get(cls, 0)}
    is_repeated = is_in_loop(subject, at)
    for call in (node for node in ast.walk(method) if _builds(node, subject)):
        is_later = is_repeated or (call not in use.replacing and _position(call) > _position(at))
        if is_later and ast.unparse(call.func) in uneven and not any(k.arg == "name" for k in call.keywords):
            raise UnlowerableInJax(
                f"decides which name Flax gives a later `{ast.unparse(call.func)}`", "Give each a `name`."
            )


def _variable_name(cls: str, name: ast.expr | None) -> str:
    """Return a name such as `dense_layer` for a submodule, from its `name=` or else from its class."""
    if isinstance(name, (ast.Attribute, ast.Subscript)):
        return "layer"
    stem = str(name.value) if isinstance(name, ast.Constant) else cls.rpartition(".")[2]
    stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower() if stem.isidentifier() else "layer"
    return stem if stem.endswith("layer") else f"{stem}_layer"


def _position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _is_movable(subject: JaxSubject, call: ast.Call, at: ast.AST, arm: Sequence[Any]) -> bool:
    between = list(subject.ancestors(call))
    between = between[: between.index(at)]
    is_direct = all(isinstance(outer, _ALWAYS_EVALUATING) for outer in between)
    earlier = [statement for statement in arm if statement.end_lineno < call.lineno]
    is_nested = any(_builds(outer, subject) for outer in between)
    return is_direct and not is_nested and not set(read_names([call])) & set(assigned_names(earlier))


def _require_own_keys(subject: JaxSubject, at: ast.AST, use: ModuleUse, method: ast.FunctionDef) -> None:
    """Raise if tracing a side that is not taken would shift later keys, since Flax counts draws in Python."""
    is_repeated = is_in_loop(subject, at)
    callees = [ast.unparse(node.func) for node in ast.walk(method) if isinstance(node, ast.Call)]
    for call in use.calls:
        bodies = [call, *(node for function in called_from(subject, [call]) for node in body_of(function))]
        if _layers_in(subject, bodies) & {contracts.DRAWS, *contracts.DRAWING_LAYERS}:
            is_shared = list(use.replacing.values()).count(use.replacing.get(call.func)) > 1
            is_inline = call.func in use.replacing
            if is_shared or (not is_inline and (is_repeated or callees.count(ast.unparse(call.func)) > 1)):
                what = f"decides how often `{ast.unparse(call.func)}` draws a key"
                raise UnlowerableInJax(what, "Draw the key above the branch, and pass it in.")
