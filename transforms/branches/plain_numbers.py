"""Passes Python numbers into the functions of `torch.cond` and `torch.while_loop`.

Under export those functions can neither take an unbacked number nor close over one, so it crosses as a 0-d tensor.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Change, Replace, expression, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import variables_at
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.branches.plain_results import as_scalar_tensor, is_number


@dataclasses.dataclass
class Numbers:
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The 0-d tensor for each variable."""
    counters: set[str] = dataclasses.field(default_factory=set)
    """The variables that the functions only count with, and so leave as tensors."""
    preamble: list[Change] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, subject: Subject, at: ast.stmt, body: Sequence[ast.stmt], read: Iterable[str]) -> Numbers:
        """Find the numbers among the variables `read` that are unbacked, or that `body` assigns."""
        self, variables, assigned = cls(), variables_at(subject, at), assigned_names(body)
        for name in (name for name in read if name in variables):
            if not variables[name].holds(Kind.HOST) and not (name in assigned and is_number(variables[name])):
                continue
            if not is_number(variables[name]):
                raise NoPlainForm
            sources = definitions_of(name, at, subject.draft.parents)
            categories = {source and subject.traits.category(source) for source in sources}
            if len(categories) == 1 and None not in categories:
                self.arguments[name] = as_scalar_tensor(name, is_float=categories == {"float"})
            elif len(sources) == 1 and name not in assigned:
                self.arguments[name] = self._tensor_behind(subject, name, sources[0])
            else:
                raise NoPlainForm
            if (
                categories == {"int"}
                and name in assigned
                and all(_is_counter_step(subject, n) for n in _uses(name, body))
            ):
                self.counters.add(name)
        return self

    def _tensor_behind(self, subject: Subject, name: str, source: ast.expr | None) -> str:
        """Give a name to the tensor in `name = tensor.item()`, whose dtype the text does not show."""
        operation, arguments = subject.traits.operation(source) if source else ("", [])
        statement = subject.parent(source) if source else None
        if operation != "item" or not isinstance(statement, ast.Assign):
            raise NoPlainForm
        kept, tensor = subject.fresh(f"{name}_tensor"), arguments[0]
        is_new = subject.traits.is_new(tensor) or not subject.value(tensor).storage
        value = tensor if is_new else expression("{tensor}.clone()", tensor=tensor)
        code = statements("{kept} = {value}\n{name} = {kept}.item()", kept=kept, value=value, name=name)
        self.preamble.append(Replace(statement, code))
        return kept

    def unwrapped(self, names: Container[str]) -> list[Any]:
        """Return the statements that turn the parameters among `names` into numbers again."""
        numbers = [name for name in self.arguments if name in names and name not in self.counters]
        return [statements("{name} = {name}.item()", name=name) for name in numbers]

    def counter_updates(self, subject: Subject, body: Sequence[ast.stmt]) -> dict[Any, Any]:
        """Return a replacement for each `counter += 1`, which would change an operand in place."""
        found = {}
        for name in self.counters:
            for step in map(subject.parent, _uses(name, body)):
                template = "{name} = {name} + {n}" if isinstance(step.op, ast.Add) else "{name} = {name} - {n}"
                found[step] = statements(template, name=name, n=step.value)
        return found


def guards_on_unbacked_size(subject: Subject, at: ast.AST, arms: Sequence[ast.AST]) -> bool:
    """Return whether the arms use an unbacked size in a way that export takes, but not inside `torch.cond`."""
    variables = variables_at(subject, at)
    for node in (node for arm in arms for node in ast.walk(arm)):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=index) if name in variables:
                if variables[name].may_be(Kind.RAGGED) and not subject.value(index).holds(ARRAYS | Kind.NONE):
                    return True
            case ast.Call(func=callee, args=[first, *_]) if subject.value(first).may_be(Kind.RAGGED):
                names = {subject.traits.operation(node)[0], *torch_layers(subject.value(callee))}
                if names & contracts.GUARDING_IN_COND:
                    return True
    return False


def _uses(name: str, body: Sequence[ast.stmt]) -> list[ast.Name]:
    nodes = [node for statement in body for node in ast.walk(statement)]
    return [node for node in nodes if isinstance(node, ast.Name) and node.id == name]


def _is_counter_step(subject: Subject, use: ast.Name) -> bool:
    step = subject.parent(use)
    is_step = isinstance(step, ast.AugAssign) and isinstance(step.op, (ast.Add, ast.Sub))
    return is_step and isinstance(step.value, ast.Constant)
