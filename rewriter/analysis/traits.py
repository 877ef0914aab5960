"""What the text of one function shows for certain about a value: its dtype, its rank, and whether its memory is new.

`Value` says what a value may be. A plain form needs what it must be, so every answer here errs towards "not known".
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.definitions import Definitions, definitions_of
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.host_reads import is_of_tensor
from rewriter.analysis.references import is_built, is_module
from rewriter.analysis.syntax import keyword_of
from rewriter.analysis.values import ARRAYS, NUMBERS, UNSURE, Kind, Mark

Category = Literal["bool", "int", "float"]
"""The kind of a tensor's dtype, or the type of a Python number."""
Answer = TypeVar("Answer")

_MAX_STEPS = 300
"""Variables that one question may follow. In a loop, the paths through their definitions grow exponentially."""
_PROMOTION: tuple[Category, ...] = ("bool", "int", "float")
_CONVERSIONS: dict[str, Category] = {"builtins.bool": "bool", "builtins.int": "int", "builtins.float": "float"}
_DTYPES: dict[str, Category] = {"bool": "bool", "int": "int", "long": "int", "float": "float", "bfloat": "float"}


@dataclasses.dataclass
class Traits:
    facts: Facts
    parents: Mapping[ast.AST, ast.AST]
    _visiting: set[ast.AST] = dataclasses.field(default_factory=set)
    _steps: int = 0

    def definitions(self, name: ast.Name) -> Definitions:
        return definitions_of(name.id, name, self.parents)

    def _agreed(self, name: ast.Name, ask: Callable[[ast.expr], Answer]) -> Answer | None:
        """Return the answer that all definitions of the variable give."""
        self._steps = self._steps + 1 if self._visiting else 0
        if name in self._visiting or self._steps > _MAX_STEPS:
            return None
        self._visiting.add(name)
        try:
            answers = {None if value is None else ask(value) for value in self.definitions(name)}
        finally:
            self._visiting.discard(name)
        return answers.pop() if len(answers) == 1 else None

    def operation(self, node: ast.AST) -> tuple[str, list[ast.expr]]:
        """Return the name of a torch function or a tensor's method, and its positional arguments with the receiver."""
        site = self.facts.calls.get(node) if isinstance(node, ast.Call) else None
        if site is None or not (is_of_tensor(site) or self._is_method_of_input(site)) or site.open_ended:
            return "", []
        receiver = [site.node.func.value] if isinstance(site.node.func, ast.Attribute) and not site.name else []
        return site.operation, [*receiver, *site.node.args]

    def _is_method_of_input(self, site: CallSite) -> bool:
        return not site.name and site.receiver is not None and site.receiver.only(Kind.INPUT)

    def is_static(self, node: ast.expr) -> bool:
        """Return whether it is a Python number that no tensor's values decide."""
        value = self.facts.value(node)
        return (
            value.only(NUMBERS)
            and not value.names()
            and not any(is_module(r) or is_built(r) for r in value.references)
        )

    # Dtypes

    def category(self, node: ast.expr) -> Category | None:
        """Return the kind of the dtype of `node`, or its type if it is a Python number. Return `None` if unknown."""
        match node:
            case ast.Constant(value=bool()) | ast.Compare() | ast.UnaryOp(op=ast.Not()):
                return "bool"
            case ast.Constant(value=int()):
                return "int"
            case ast.Constant(value=float()) | ast.BinOp(op=ast.Div()):
                return "float"
            case ast.Name():
                return self._agreed(node, self.category) or self._declared(node) or self._tested(node)
            case ast.UnaryOp(operand=operand):
                return self.category(operand)
            case ast.BinOp(left=left, op=op, right=right):
                return self._of_arithmetic(left, op, right)
            case ast.IfExp(body=body, orelse=orelse):
                return self.category(body) if self.category(body) == self.category(orelse) else None
            case ast.Subscript(value=ast.Attribute(attr="shape")):
                return "int"
            case ast.Subscript(value=container) if self.facts.value(container).only(ARRAYS | Kind.INPUT):
                return self.category(container)
            case ast.Call():
                return self._of_call(node)
        return None

    def _of_arithmetic(self, left: ast.expr, op: ast.operator, right: ast.expr) -> Category | None:
        # A counter that a loop adds to is one of its own definitions.
        sides = [side for side in (left, right) if side not in self._visiting]
        found = [self.category(side) for side in sides]
        if isinstance(op, (ast.BitAnd, ast.BitOr, ast.BitXor)):
            return found[0] if len(set(found)) == 1 else None
        if "float" in found:
            return "float"
        return "int" if None not in found and "int" in found and not isinstance(op, ast.Pow) else None

    def _declared(self, name: ast.Name) -> Category | None:
        """Return what the annotation of a parameter says, if the variable still holds the argument."""
        arguments = self.facts.function.args
        annotations = [p.annotation for p in (*arguments.args, *arguments.kwonlyargs) if p.arg == name.id]
        text = (
            ast.unparse(annotations[0]) if annotations and annotations[0] and self.definitions(name) == [None] else ""
        )
        is_rebound = any(
            isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
            for node in self.parents
        )
        return "float" if "FloatTensor" in text and not is_rebound else None

    def _tested(self, name: ast.Name) -> Category | None:
        """Return what a test such as `x.dtype == torch.float16` around the variable says."""
        inner: ast.AST = name
        while (outer := self.parents.get(inner)) is not None:
            if isinstance(outer, ast.If) and inner in outer.body:
                is_and = isinstance(outer.test, ast.BoolOp) and isinstance(outer.test.op, ast.And)
                for part in outer.test.values if is_and else [outer.test]:  # type: ignore[attr-defined]
                    match part:
                        case ast.Compare(ast.Attribute(ast.Name() as tested, "dtype"), [ast.Eq()], [dtype]):
                            if tested.id == name.id and self.definitions(tested) == self.definitions(name):
                                return self._of_dtype(dtype)
            inner = outer
        return None

    def _of_dtype(self, node: ast.expr) -> Category | None:
        return _DTYPES.get(self.facts.external(node).removeprefix("torch.").rstrip("0123456789"))

    def _of_call(self, node: ast.Call) -> Category | None:
        name = self.facts.external(node.func)
        if name == "torch.sym_not":
            return "bool"
        if name in _CONVERSIONS or name == "builtins.len":
            return _CONVERSIONS.get(name, "int")
        if name.startswith("math."):
            function = name.removeprefix("math.")
            if function.startswith("is"):
                return "bool"
            return "int" if function in contracts.ROUNDING else "float"
        if self._calls_layer(node, contracts.FLOATING_LAYERS):
            return "float"
        operation, arguments = self.operation(node)
        if dtype := keyword_of(node, "dtype"):
            return self._of_dtype(dtype)
        if (name, len(arguments)) in (("torch.full", 2), ("torch.as_tensor", 1)):
            return self.category(arguments[-1])
        if operation in contracts.MASK_MAKERS | contracts.TENSOR_PREDICATES:
            return "bool"
        if operation in contracts.INTEGER_RESULTS or operation in contracts.FLOATING_RESULTS:
            return "int" if operation in contracts.INTEGER_RESULTS else "float"
        if operation == "where" and len(arguments) == 3 and name:
            return self._widest(arguments[1:])
        first = self.category(arguments[0]) if arguments else None
        if operation in ("sum", "cumsum"):
            return "int" if first == "bool" else first
        if operation in ("clamp", "clip", "max", "min") and first == "float":
            return first
        is_move = operation == "to" and all("device" in ast.unparse(argument) for argument in arguments[1:])
        is_reduction = operation in ("max", "min") and len(arguments) == 1 and not node.keywords
        return first if operation in contracts.SAME_DTYPE or is_move or is_reduction else None

    def _widest(self, nodes: Iterable[ast.expr]) -> Category | None:
        found = [self.category(node) for node in nodes]
        if "float" in found:
            return "float"
        return None if None in found else max(found, key=_PROMOTION.index)  # type: ignore[arg-type]

    def _calls_layer(self, node: ast.expr, kinds: frozenset[str]) -> bool:
        """Return whether `node` calls a layer of torch, and each that it may be is among `kinds`."""
        layers = torch_layers(self.facts.value(node.func)) if isinstance(node, ast.Call) else set()
        return bool(layers) and layers <= kinds

    # Shapes

    def is_scalar(self, node: ast.expr) -> bool:
        """Return whether it is a Python number or a 0-d tensor."""
        if not self.facts.value(node).holds(ARRAYS | UNSURE) and not isinstance(node, ast.BinOp):
            return True
        if isinstance(node, ast.Name):
            return bool(self._agreed(node, self.is_scalar))
        if isinstance(node, (ast.Compare, ast.BinOp, ast.UnaryOp, ast.BoolOp)):
            return all(self.is_scalar(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        operation, arguments = self.operation(node)
        if not isinstance(node, ast.Call) or not operation or len(arguments) != 1 or node.keywords:
            return False
        is_pointwise = operation in contracts.POINTWISE | contracts.POINTWISE_TESTS
        return operation in contracts.FULL_REDUCTIONS or (is_pointwise and self.is_scalar(arguments[0]))

    def like(self, node: ast.expr, inside: set[ast.AST]) -> str | None:
        """Return the variable whose shape and dtype `node` has, looking through those that are set `inside`."""
        match node:
            case ast.Name():
                definitions = self.definitions(node)
                if inside.isdisjoint(definitions):
                    return node.id if self.facts.value(node).only(Kind.TENSOR | Kind.INPUT) else None
                return self.like(definitions[0], inside) if len(definitions) == 1 and definitions[0] else None
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.like(operand, inside)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right=right):
                tensors = [side for side in (left, right) if not self.is_static(side)]
                numbers = [side for side in (left, right) if self.is_static(side)]
                stays = not isinstance(op, ast.Div) and all(self.category(number) == "int" for number in numbers)
                return self._like_all(tensors, inside, stays)
        operation, arguments = self.operation(node)
        if not isinstance(node, ast.Call) or operation not in contracts.POINTWISE or keyword_of(node, "dtype"):
            return None
        others = [*arguments[1:], *(keyword.value for keyword in node.keywords)]
        if not all(map(self.is_static, others)):
            return None
        stays = operation in contracts.SAME_DTYPE or all(self.category(other) == "int" for other in others)
        return self._like_all(arguments[:1], inside, stays)

    def _like_all(self, tensors: list[ast.expr], inside: set[ast.AST], keeps_integers: bool) -> str | None:
        variables = {self.like(tensor, inside) for tensor in tensors}
        categories = {self.category(tensor) for tensor in tensors}
        is_kept = categories == {"float"} or (keeps_integers and "bool" not in categories)
        return variables.pop() if len(variables) == 1 and is_kept else None

    # Memory

    def is_new(self, node: ast.expr) -> bool:
        """Return whether evaluating it allocates the result."""
        match node:
            case ast.BinOp() | ast.Compare() | ast.UnaryOp(ast.USub() | ast.Invert()):
                return True
        operation, _ = self.operation(node)
        allocating = (
            contracts.CHEAP_AND_SAFE | contracts.UNBOUNDED_SLOPE | contracts.CONTIGUOUS_RESULTS
        ) - contracts.VIEWS
        if operation in allocating - {"asarray", "pad"}:
            return not self.facts.value(node).storage
        return self._calls_layer(node, contracts.FLOATING_LAYERS)

    def is_contiguous(self, node: ast.expr) -> bool:
        """Return whether its result is new, and contiguous whatever the strides of its operands."""
        operation, _ = self.operation(node)
        return operation in contracts.CONTIGUOUS_RESULTS or self._calls_layer(node, contracts.CONTIGUOUS_LAYERS)

    def is_number(self, node: ast.expr) -> bool:
        """Return whether it is one Python number, which tensor values may decide."""
        value = self.facts.value(node)
        is_many = value.marks & (Mark.NUMPY | Mark.LIST | Mark.UNEVEN)
        return value.only(NUMBERS | Kind.HOST) and not is_many and not value.names()
