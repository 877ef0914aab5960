from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis.attribute_uses import uses_of
from rewriter.analysis.construction import REGISTRATION, can_set_up, initialiser_of
from rewriter.analysis.contracts import BUILDS_ON_META
from rewriter.analysis.facts import CallSite
from rewriter.analysis.state import modules_of
from rewriter.analysis.values import Kind
from rewriter.engine.code import call, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.state.attributes import built_instances, initial_values


@rule(
    Stage.HOIST,
    (),
    fixes=[
        Example("return x[:, self.order.to(x.device)]", "self.order = torch.tensor([3, 0, 1, 2])", target="export"),
        Example("return x * self.rates.to(x.device)", "self.rates = torch.arange(4.0)"),
    ],
    leaves=[
        Example("return x * self.rates.to(x.device)", "self.rates = torch.arange(4.0)", target="export"),
        Example("return x * self.rates.to(x.device)", 'self.register_buffer("rates", torch.arange(4.0))'),
        Example("return x * self.rates.to(torch.float32)", "self.rates = torch.arange(4.0)"),
    ],
)
def device_move(subject: Subject) -> Outcomes:
    """A plain tensor attribute that `forward` moves to a device becomes a non-persistent buffer.

    It then follows `.to(device)`, and the move in `forward` copies nothing. The move stays, for inputs on another
    device. Integers and masks get a literal `register_buffer`. `.to(dtype)` would round any other buffer, so that
    takes a helper, and is left out where the target is one of torch's own tracers.
    """
    for node in subject.find(ast.Call):
        match node.func:
            case ast.Attribute(value=ast.Attribute(value=ast.Name(id="self") as owner, attr=name) as moved):
                is_own = subject.value(moved).only(Kind.TENSOR) and modules_of(subject.facts, owner)
            case _:
                continue
        if is_own and _moves(subject.facts.calls[node]) and can_set_up(subject.program, subject.unit):
            if _is_plain_tensor(subject, name) and (setup := _registration(subject, name)) is not None:
                yield Edit(node, f"`{name}` is copied to the input's device on every call.", [], setup=[setup])


def _registration(subject: Subject, name: str) -> Any:
    """Return the code for `__init__` that makes the attribute a buffer, or `None` if the target allows none."""
    pinned = None if subject.options.is_torch_only else call("{rt}.pin_buffers", "self", literal(name))
    modules = set(subject.unit.receivers())
    uses = uses_of(subject.program, subject.unit, subject.facts, modules)
    if not _is_never_cast(subject, name) or any(use.name == name and use.store is not None for use in uses):
        return pinned
    register = statements(REGISTRATION.format(name="{name}"), name=literal(name))
    imports = subject.unit.source.module.imports.values()
    if not subject.program.resolver.is_live and not any(path.startswith(BUILDS_ON_META) for path in imports):
        return register
    guard = "if not torch.empty(0).is_meta:  # Loading would leave a buffer uninitialized.\n    {register}"
    return pinned or statements(guard, register=register)


def _is_never_cast(subject: Subject, name: str) -> bool:
    """Return whether the tensor holds integers or truth values, which `.to(dtype)` leaves as they are."""
    if subject.program.resolver.is_live:
        tensors = [vars(module)[name] for module in built_instances(subject, subject.unit.receivers())]
        return not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
    return all(map(_makes_integers, initial_values(subject, f"self.{name}")))


def _makes_integers(value: ast.expr) -> bool:
    match value:
        case ast.Call(keywords=keywords) if dtypes := [k.value for k in keywords if k.arg == "dtype"]:
            is_torch = ast.unparse(value.func).startswith("torch.")
            return is_torch and ast.unparse(dtypes[0]).startswith(("torch.int", "torch.long", "torch.bool"))
        case ast.Call(func=ast.Attribute(attr="long" | "int" | "bool" | "argsort" | "randperm")):
            return True
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch"), attr="arange" | "tensor"), args=arguments):
            leaves = [n for argument in arguments for n in ast.walk(argument) if isinstance(n, ast.expr)]
            leaves = [leaf for leaf in leaves if not isinstance(leaf, (ast.List, ast.Tuple, ast.UnaryOp))]
            return bool(leaves) and all(isinstance(n, ast.Constant) and isinstance(n.value, int) for n in leaves)
    return False


def _moves(site: CallSite) -> bool:
    names_device = "device" in site.keywords or any("device" in ast.unparse(arg) for arg in site.node.args[:1])
    takes_tensor = any(value.may_be(Kind.TENSOR | Kind.INPUT) for value in site.args[:1])
    return site.operation == "cuda" or (site.operation in ("to", "type_as") and (names_device or takes_tensor))


def _is_plain_tensor(subject: Subject, name: str) -> bool:
    if subject.program.resolver.is_live:
        modules = built_instances(subject, subject.unit.receivers())
        return all(type(vars(module).get(name)).__name__ == "Tensor" for module in modules)
    initialiser = initialiser_of(subject.unit.source)
    body = [] if initialiser is None else initialiser.node.body
    values = [s.value for s in body if isinstance(s, ast.Assign) and f"self.{name}" in map(ast.unparse, s.targets)]
    is_emulator_call = any(word in ast.unparse(value) for value in values for word in ("Parameter(", "Buffer("))
    is_registered = any("_buffer" in line and repr(name) in line for line in map(ast.unparse, body))
    return bool(values) and not is_emulator_call and not is_registered
