from __future__ import annotations

import ast

from rewriter.analysis.construction import can_set_up, initialiser_of
from rewriter.analysis.state import modules_of
from rewriter.analysis.values import Kind
from rewriter.engine.code import call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.TIDY,
    (),
    fixes=[Example("return x * self.rates.to(x.device)", "self.rates = torch.arange(4.0)")],
    leaves=[
        Example("return x * self.rates.to(x.device)", 'self.register_buffer("rates", torch.arange(4.0))'),
        Example("return x * self.rates.to(torch.float32)", "self.rates = torch.arange(4.0)"),
    ],
)
def device_move(subject: Subject) -> Outcomes:
    """A plain tensor attribute that `forward` moves to a device becomes a non-persistent buffer.

    It then follows `.to(device)`, and the move in `forward` copies nothing. Unlike an ordinary buffer it keeps its
    dtype under `.to(dtype)` and its values under `from_pretrained`. The move stays, for inputs on another device.
    """
    for node in subject.find(ast.Call):
        match node.func:
            case ast.Attribute(value=ast.Attribute(value=ast.Name(id="self") as owner, attr=name) as moved):
                if (
                    _moves(subject, node)
                    and subject.value(moved).only(Kind.TENSOR)
                    and modules_of(subject.facts, owner)
                ):
                    if can_set_up(subject.program, subject.unit) and _is_plain_tensor(subject, name):
                        setup = call("{rt}.pin_buffers", "self", literal(name))
                        yield Edit(node, f"`{name}` is copied to the input's device on every call.", [], setup=[setup])


def _moves(subject: Subject, node: ast.Call) -> bool:
    operation, site = node.func.attr, subject.facts.calls[node]  # type: ignore[attr-defined]
    names_device = "device" in site.keywords or any("device" in ast.unparse(arg) for arg in node.args[:1])
    takes_tensor = any(value.may_be(Kind.TENSOR | Kind.INPUT) for value in site.args[:1])
    return operation == "cuda" or (operation in ("to", "type_as") and (names_device or takes_tensor))


def _is_plain_tensor(subject: Subject, name: str) -> bool:
    world = subject.program.world
    if world.is_live:
        modules = [module for receiver in subject.unit.receivers() for module in world.instances(receiver)]  # type: ignore[attr-defined]
        return all(type(vars(module).get(name)).__name__ == "Tensor" for module in modules)
    initialiser = initialiser_of(subject.unit.source)
    body = [] if initialiser is None else initialiser.node.body
    values = [s.value for s in body if isinstance(s, ast.Assign) and f"self.{name}" in map(ast.unparse, s.targets)]
    is_registered = any(word in ast.unparse(value) for value in values for word in ("Parameter(", "Buffer("))
    return (
        bool(values)
        and not is_registered
        and not any("pin_buffers" in (t := ast.unparse(s)) and repr(name) in t for s in body)
    )
