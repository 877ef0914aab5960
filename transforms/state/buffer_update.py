from __future__ import annotations

import ast
import contextlib
from typing import Any

from rewriter.analysis.attribute_uses import Use, uses_of
from rewriter.analysis.construction import is_buffer
from rewriter.analysis.facts import Store
from rewriter.analysis.references import Instance
from rewriter.analysis.state import modules_of, state_of
from rewriter.analysis.traits import Traits
from rewriter.analysis.values import Kind
from rewriter.engine.code import call, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm, condition_of
from rewriter.transforms.branches.plain_operators import may_run_anyway
from rewriter.transforms.state.arms import beside_span
from rewriter.transforms.state.entries import NOT_SHARED

_AVERAGE = 'self.register_buffer("average", torch.zeros(4))'
_UPDATE = "self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)\n"
_MAKERS = {f"torch.{name}" for name in "zeros ones full tensor empty eye arange linspace rand randn".split()}
_NEW = """\
{new} = {value}
if {new}.shape != {buffer}.shape or {new}.dtype != {buffer}.dtype:
    raise NotImplementedError("An exported program cannot change the shape or the dtype of a buffer.")"""


@rule(
    Stage.OPTIONAL,
    ("export",),
    attempt="plain",
    instead_of=("forward-state",),
    fixes=[
        Example(f"{_UPDATE}return x - self.average", _AVERAGE),
        Example(
            "peak = x.detach().abs().max()\nif peak > self.peak:\n    self.peak = peak\nreturn x / self.peak",
            'self.register_buffer("peak", torch.ones(()))',
        ),
    ],
    leaves=[
        Example(f"old = self.average\n{_UPDATE}return x - old", _AVERAGE),
        Example(f"{_UPDATE}return x - self.average - self.first", f"{_AVERAGE}\nself.first = self.average"),
        Example(f"{_UPDATE}return x - self.average", "self.average = torch.zeros(4)"),
    ],
)
def buffer_update(subject: Subject) -> Outcomes:
    """A buffer that `forward` replaces for the next call is updated with `copy_` while exporting.

    torch.export silently drops the assignment, in all but the root module. It is left to `forward-state` if a variable
    or another attribute may still hold the old tensor.
    """
    if not subject.is_torch_only:
        return
    for store in subject.facts.stores.values():
        statement = subject.statement_of(store.node)
        if "export" in subject.facts.excluded[statement] or not _is_kept_buffer(subject, store):
            continue
        branch = subject.parent(statement)
        with contextlib.suppress(NoPlainForm):
            if not store.decided and subject.options.state == "keep":
                node, traced = statement, _copies(subject, [statement], None)
            elif isinstance(branch, ast.If) and statement is branch.body[0] and subject.program.only_exports:
                node, traced = branch, _conditional(subject, branch)
            else:
                continue
            change = beside_span(subject, [node], traced, expression("torch.compiler.is_exporting()"))
            note = NOT_SHARED if subject.options.state == "keep" else ""
            reason = f"The forward pass replaces the buffer `{store.name}`, which export drops."
            yield Edit(node, reason, [change], note)


def _conditional(subject: Subject, branch: ast.If) -> list[Any]:
    is_nested = any(isinstance(o, (ast.If, ast.While)) and subject.decides(o.test) for o in subject.ancestors(branch))
    if branch.orelse or is_nested or not subject.decides(branch.test):
        raise NoPlainForm
    return _copies(subject, branch.body, condition_of(subject, [branch.test]).as_scalar())


def _copies(subject: Subject, body: list[ast.stmt], test: Any) -> list[Any]:
    """Return a `copy_` for each statement of `body`, which changes the buffer only where `test`, if given, holds."""
    stores, code = {store.node: store for store in subject.facts.stores.values()}, []
    if test is not None and len(body) > 1:
        code.append(statements("{name} = {test}", name=(name := subject.fresh("taken")), test=test))
        test = name
    for statement in body:
        match statement:
            case ast.Assign([ast.Attribute() as node], value):
                store = stores.get(node)
            case ast.Expr(ast.Call(ast.Attribute(attr="register_buffer"), [_, value, *_]) as registration):
                store = stores.get(registration)
            case _:
                raise NoPlainForm
        if store is None or not _is_kept_buffer(subject, store):
            raise NoPlainForm
        if test is not None and not may_run_anyway(subject, value):
            raise NoPlainForm
        buffer, new = f"{ast.unparse(store.owner)}.{store.name}", subject.fresh(f"new_{store.name.lstrip('_')}")
        picked = new if test is None else call("torch.where", test, new, buffer)
        code += [statements(_NEW, new=new, value=value, buffer=buffer), call(f"{buffer}.copy_", picked)]
    return code


def _is_kept_buffer(subject: Subject, store: Store) -> bool:
    """Return whether the write is state in a buffer whose tensor nothing else holds."""
    program, modules = subject.program, modules_of(subject.facts, store.owner)
    if not modules or not store.value.only(Kind.TENSOR) or not isinstance(store.owner, ast.Name):
        return False
    if not all(is_buffer(program.resolver, module, store.name) for module in modules):
        return False
    changed = subject.effects(subject.node.body).mutated
    if any(store.value.storage & subject.value(target).storage for target in changed):
        return False
    uses = [use for use in uses_of(program, subject.unit, subject.facts, modules) if use.name == store.name]
    if not all(use.store is not None or _is_used_up(use) for use in uses):
        return False
    is_state = store.name in state_of(program, modules).carried
    return is_state and all(_starts_alone(program.resolver, module, store.name) for module in modules)


def _is_used_up(use: Use) -> bool:
    """Return whether the read only goes into a new tensor, or asks for a size or a type."""
    parents = {child: parent for parent in ast.walk(use.facts.function) for child in ast.iter_child_nodes(parent)}
    traits, parent = Traits(use.facts, parents), parents[use.node]
    if isinstance(parent, ast.Attribute):
        if parent.attr in ("shape", "dtype", "device", "copy_"):
            return True
        parent = parents[parent]
    return isinstance(parent, ast.expr) and traits.is_new(parent)


def _starts_alone(resolver: Any, module: Instance, name: str) -> bool:
    """Return whether construction gives the buffer memory of its own."""
    if resolver.is_live:
        tables = [
            (own._buffers[name], [*vars(own).values(), *own._buffers.values()]) for own in resolver.instances(module)
        ]
        return all(
            buffer is not None and buffer.is_contiguous() and sum(other is buffer for other in others) == 1
            for buffer, others in tables
        )
    values = []
    for node in ast.walk(resolver.members(module.cls)["__init__"]):
        match node:
            case ast.Attribute(_, key, ast.Load()) if key == name:
                return False
            case ast.Call(_, [ast.Constant(key), value, *_]) if key == name:
                values.append(value)
            case ast.Assign([ast.Attribute(_, key)], ast.Call(_, [value, *_])) if key == name:
                values.append(value)
    return bool(values) and all(isinstance(v, ast.Call) and ast.unparse(v.func) in _MAKERS for v in values)
