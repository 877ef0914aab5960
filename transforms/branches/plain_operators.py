"""When a literal `torch.where` or `torch.cond` is exact, and how each is called."""

from __future__ import annotations

import ast
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.analysis.contracts import LITERALS, UNBOUNDED_SLOPE
from rewriter.analysis.effects import Effects, is_log_call
from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.liveness import Liveness, read_names
from rewriter.analysis.program import Program
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind, Value, storage_of
from rewriter.engine.code import call, expression, tuple_of
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import is_in_lambda, variables_at
from rewriter.transforms.branches.conditions import Condition, NoPlainForm
from rewriter.transforms.branches.inlining import Inlined
from rewriter.transforms.branches.logic import is_test_of
from rewriter.transforms.branches.plain_numbers import guards_on_unbacked_size
from rewriter.transforms.branches.plain_results import Result


def where_call(
    subject: Subject,
    node: ast.If | ast.IfExp,
    condition: Condition,
    result: Result,
    first: Inlined,
    second: Inlined,
    effects: Effects,
) -> Any:
    """Return the call of `torch.where`, or `None` where it would broadcast, promote, fail or spoil a gradient."""
    sources = [side.node for side in (first, second) if side.node is not None]
    if first.is_branch or second.is_branch or effects.writes or not all(may_run_anyway(subject, s) for s in sources):
        return None
    if is_in_lambda(subject, node) and result.is_tensor:
        return None  # The result of an arm has to be contiguous.
    inside = set(ast.walk(node))
    assigned = [inner.value for inner in inside if isinstance(inner, ast.Assign)]
    if not all(may_run_anyway(subject, value) for value in assigned):
        return None
    codes = [first.code, second.code]
    if result.is_tensor:
        likes = {
            side.code if side.node is None else subject.traits.like(side.node, inside) for side in (first, second)
        }
        if len(likes) > 1 or None in likes:
            return None
    elif result.needs_item and result.category == "float":
        codes[0] = result.returned(subject, first.code, None)
    if not subject.is_torch_only and (condition.may_be_python or not result.is_tensor):
        return None  # Under torchax, these would make a tensor that is not on its device.
    return result.received(call("torch.where", condition.as_scalar(), *codes))


def may_run_anyway(subject: Subject, node: ast.expr) -> bool:
    """Return whether computing it is cheap and cannot fail, and a zero gradient for its result stays zero."""
    effects = subject.effects([node])
    if effects.risky or effects.draws or effects.writes or effects.obstacles or effects.units:
        return False
    if any(subject.value(inner).may_be(Kind.RAGGED) for inner in ast.walk(node) if inner in subject.facts.values):
        return False
    return not effects.steep or all(_is_linear(subject, inner) for inner in ast.walk(node))


def _is_linear(subject: Subject, node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return subject.traits.operation(node)[0].rstrip("_") not in UNBOUNDED_SLOPE
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, (ast.Mult, ast.Div, ast.Pow)):
        return True
    left, right = (subject.value(side).may_be(DATA | UNSURE) for side in (node.left, node.right))
    if isinstance(node.op, ast.Mult):
        return not (left and right)
    return not right and not (left and isinstance(node.op, ast.Pow))


def cond_guard(subject: Subject, node: ast.AST, effects: Effects) -> Any:
    """Return the test under which a literal `torch.cond` or `torch.while_loop` may run. Raises where there is none.

    Under torch.compile, torch 2.13 silently drops a write to an attribute after such an operator, if the object was
    written before it too. It also draws random numbers again in backward, and inductor may mistake strides.
    `rt.tensor_cond` works around those, so it serves torch.compile unless plain PyTorch was asked for.
    """
    if not subject.is_torch_only or any(_logs(subject, unit.facts) for unit in effects.units if unit.facts):
        raise NoPlainForm
    if any(isinstance(inner, ast.Name) and inner.id == "super" for inner in ast.walk(node)):
        raise NoPlainForm
    arms = [part for part in ast.iter_child_nodes(node) if not is_test_of(node, part)]
    code = [*((subject.facts, arm) for arm in arms), *((u.facts, u.source.node) for u in effects.units if u.facts)]
    if "onnx" in subject.options.tracers and any(_has_literal(facts, part) for facts, part in code):
        raise NoPlainForm
    if not subject.options.plain and _reads_a_size_twice(subject, node, arms):
        raise NoPlainForm
    if subject.program.only_exports:
        return expression("torch.compiler.is_exporting()")
    if not subject.options.plain or effects.draws or _writes_attributes(subject.program):
        raise NoPlainForm
    return subject.tracing


def _reads_a_size_twice(subject: Subject, node: ast.AST, arms: list[ast.AST]) -> bool:
    """Return whether an arm reads a size from outside twice. If it is dynamic, exporting `torch.cond` fails."""
    sizes = {name for name, value in variables_at(subject, node).items() if value.may_be(Kind.SHAPE)}
    sides = [node.body, node.orelse] if isinstance(node, ast.If) else [[arm] for arm in arms]
    reads = [
        [n.id for part in side for n in ast.walk(part) if isinstance(n, ast.Name) and n.id in sizes] for side in sides
    ]
    return any(len(names) > len(set(names)) for names in reads)


def _has_literal(facts: Facts, code: ast.AST) -> bool:
    """Return whether the code makes a tensor of Python data, which torch cannot decompose inside `torch.cond`."""
    for node in (node for node in ast.walk(code) if node in facts.excluded):
        match node:
            case ast.Call() if node in facts.calls and facts.calls[node].operation in LITERALS:
                return True
            case ast.Assign(targets=[ast.Subscript()], value=value) if not facts.value(value).only(ARRAYS):
                return True
            case ast.Subscript() if any(facts.value(part).may_be(Kind.CONTAINER) for part in index_parts(node)):
                return True
    return False


def _logs(subject: Subject, facts: Facts) -> bool:
    """Return whether the function logs. That stops the functions of `torch.cond`, which export compiles too."""
    if "compile" in subject.options.tracers:
        return False  # `logging-call` puts it under a guard.
    return any(is_log_call(facts, node) and "compile" not in facts.excluded[node] for node in facts.calls)


def _writes_attributes(program: Program) -> bool:
    """Return whether the model writes an attribute. A method that is not read, such as a cache's `update`, may."""
    for _, facts in program.analysed():
        if facts.stores or any(site.operation == "update" and not site.name for site in facts.calls.values()):
            return True
    return False


@dataclasses.dataclass(frozen=True)
class CondOperands:
    """What `torch.cond` passes to its functions. They take all else from their closure."""

    arguments: dict[str, Any]
    """By the name of the parameter."""

    @classmethod
    def of(
        cls,
        subject: Subject,
        at: ast.AST,
        nodes: Sequence[ast.AST],
        results: Sequence[str] = (),
        passed: Mapping[str, str] | None = None,
        numbers: Mapping[str, Any] | None = None,
    ) -> CondOperands:
        """Collect the operands for the branch or the loop `at`. Raise where one cannot cross.

        `passed` are the tensors that the functions assign to, and `numbers` the 0-d tensors, by parameter.
        """
        variables = variables_at(subject, at)
        arguments: dict[str, Any] = dict(passed or {})
        if not all(variables[name].only(ARRAYS | Kind.INPUT) for name in arguments.values() if name in variables):
            raise NoPlainForm
        read = [name for name in read_by(at, results) if name in variables]
        if guards_on_unbacked_size(subject, at, nodes):
            raise NoPlainForm
        if any(variables[name].holds(Kind.HOST) and name not in (numbers or {}) for name in read):
            raise NoPlainForm
        # torch.cond rejects two tensors that share memory. What a caller passes may.
        seen = {token for node in nodes for token in _attribute_storage(subject, node)}
        has_argument = False
        for name in (name for name in read if variables[name].may_be(ARRAYS | Kind.INPUT)):
            storage = storage_of(variables[name])
            is_argument = bool(subject.unit.callers) and any(isinstance(t, str) and "." not in t for t in storage)
            if (storage & seen or (is_argument and has_argument)) and variables[name].only(ARRAYS | Kind.INPUT):
                arguments[name] = expression("{name}.clone()", name=name)
                continue
            seen |= storage
            has_argument |= is_argument
        # The items of a container cannot be copied in a line. Without the copies, only decomposing fails.
        if not subject.options.plain and _items_may_share_memory([variables[name] for name in read]):
            raise NoPlainForm
        return cls({**arguments, **(numbers or {})})

    @property
    def parameters(self) -> list[str]:
        return list(self.arguments)

    def read_in(self, arm: Sequence[ast.stmt]) -> list[str]:
        return [name for name in read_names(arm) if name in self.arguments]

    def lambda_of(self, value: Any) -> Any:
        return expression("lambda {parameters}: {value}", parameters=self.parameters, value=value)

    def call(self, condition: Condition, functions: Sequence[Any]) -> Any:
        operands = [tuple_of(list(self.arguments.values()))] if self.arguments else []
        return call("torch.cond", condition.code, *functions, *operands)


def read_by(node: ast.AST, results: Sequence[str]) -> list[str]:
    """Return the variables whose values from before a branch or a loop its functions use."""
    if isinstance(node, ast.While):
        live = Liveness(node.body, results).at_start | {*read_names([node.test]), *results}
        return [name for name in dict.fromkeys([*read_names([node.test, *node.body]), *results]) if name in live]
    if isinstance(node, ast.IfExp):
        return read_names([node.body, node.orelse])
    assert isinstance(node, ast.If)
    live = Liveness(node.body, results).at_start | Liveness(node.orelse, results).at_start
    return [name for name in dict.fromkeys([*read_names([*node.body, *node.orelse]), *results]) if name in live]


def _items_may_share_memory(values: Sequence[Value]) -> bool:
    """Return whether a tensor in one of the containers may share memory with another tensor among `values`."""
    items = [item for value in values if value.only(Kind.CONTAINER) for item in _tensors_in(value)]
    holders = Counter(token for value in values for tensor in _tensors_in(value) for token in tensor.storage)
    return any(holders[token] > 1 for item in items for token in item.storage)


def _tensors_in(value: Value) -> list[Value]:
    """Return `value` or the tensors in it. The element of a container of unknown length counts twice."""
    if value.may_be(ARRAYS | Kind.INPUT):
        return [value]
    parts = value.parts() if value.items is not None else value.parts() * 2
    return [tensor for part in parts for tensor in _tensors_in(part)]


def _attribute_storage(subject: Subject, node: ast.AST) -> set[Any]:
    attributes = [inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute)]
    held = [subject.value(inner) for inner in attributes if not subject.value(inner.value).may_be(ARRAYS | UNSURE)]
    return {token for value in held if value.may_be(ARRAYS) for token in value.storage}
