"""Finds the uses of unbacked numbers and sizes that export and fullgraph cannot trace, or are not known to."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import is_ranked_by_values, is_uneven, passes_proxies, torch_layers
from rewriter.analysis.facts import CallSite
from rewriter.analysis.host_reads import (
    first_input,
    index_parts,
    is_from_values,
    is_of_tensor,
    reads_number,
    size_arguments,
)
from rewriter.analysis.references import External, Nested
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind, Mark, Value
from rewriter.engine.subject import Subject

UNBACKED = Kind.HOST | Kind.RAGGED
_KEEP_TENSOR = "Keep the value in a tensor of fixed shape."
_USE_MASK = "Compute on all the rows, and mask the result."


@dataclasses.dataclass(frozen=True)
class Obstacle:
    at: ast.AST
    reason: str
    advice: str = _KEEP_TENSOR
    blocks: tuple[str, ...] | None = None
    """The tracers that fail, if not all do."""


def obstacles_in(subject: Subject) -> Iterator[Obstacle]:
    """Yield the uses that stop a wanted tracer, in source order. Tests of truth are not among them."""
    for node in subject.find(*_HANDLERS, guarded=True):
        obstacle = _HANDLERS[type(node)](subject, node)
        if obstacle is not None and (obstacle.blocks is None or subject.options.tracers & set(obstacle.blocks)):
            yield obstacle


def quoted(node: ast.AST) -> str:
    """Return the source of `node` for a message: in backticks, and cut to 60 characters."""
    text = ast.unparse(node)
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


def _call(subject: Subject, node: ast.Call) -> Obstacle | None:
    site = subject.facts.calls.get(node)
    if site is None or site.name.startswith(f"{contracts.RUNTIME}."):
        return None
    if _is_tensor_operation(site) and not _is_analysed(subject, node):
        return _tensor_operation(subject, site)
    if site.name.startswith("torch."):
        return None  # A check, or a question about a type or a device.
    if site.name:
        return _python_function(subject, site)
    if _is_analysed(subject, node):
        return None
    is_layer = bool(torch_layers(subject.value(node.func)))
    if site.receiver is not None and site.receiver.may_be(Kind.CONTAINER | Kind.HOST) and not is_layer:
        return _list_method(site, site.receiver)
    return _unread_callee(subject, site)


def _is_tensor_operation(site: CallSite) -> bool:
    """Return whether `is_of_tensor` holds, or the method is one that only a tensor has, such as `index_add_`."""
    writes_rows = site.operation.rstrip("_") in contracts.INTO_FIRST
    return is_of_tensor(site) or (writes_rows and site.receiver is not None and site.receiver.may_be(UNSURE))


def _is_analysed(subject: Subject, node: ast.Call) -> bool:
    """Return whether the callee's source is analysed, so that its obstacles are reported there."""
    return node in subject.facts.callees or any(isinstance(r, Nested) for r in subject.value(node.func).references)


def _tensor_operation(subject: Subject, site: CallSite) -> Obstacle | None:
    node, operation = site.node, site.operation.rstrip("_")
    if reads_number(site) and operation not in ("item", "tolist"):
        return Obstacle(node, f"`{operation}` takes tensor values out of the graph.")
    if operation == "tolist" and first_input(site).may_be(Kind.RAGGED):
        return Obstacle(node, "Tensor values decide the length of this list.")
    if operation == "bincount" and not subject.value(node).may_be(Kind.RAGGED):
        advice = "Count with `one_hot(...).sum(0)`, or with `scatter_add`."
        return Obstacle(node, "Tensor values decide the length of `bincount`, even with `minlength`.", advice)
    has_tensor_size = any(is_from_values(size) and size.holds(ARRAYS) for size in size_arguments(site))
    if has_tensor_size and operation not in contracts.TENSOR_SIZED:
        return Obstacle(node, f"`{operation}` is given a tensor for a size.", "Read the size with `.item()`.")
    is_unbacked = any(value.holds(UNBACKED) for value in site.inputs) or subject.value(node).holds(Kind.RAGGED)
    if not is_unbacked or site.name in ("torch.cond", "torch.while_loop"):
        return None
    if operation not in contracts.UNBACKED_OPERATIONS or _asks_for_length(site, operation):
        return Obstacle(node, f"`{operation}` needs to know a size or a number that tensor values decide.", _USE_MASK)
    return None


def _asks_for_length(site: CallSite, operation: str) -> bool:
    """Return whether the number or the rank of the results may depend on an unbacked size."""
    if operation == "one_hot":
        return len(site.inputs) < 2 or site.inputs[1].may_be(DATA)
    if operation in ("cat", "concat", "concatenate", "stack", "tensor", "as_tensor"):
        return Mark.UNEVEN in first_input(site).marks
    if operation not in ("squeeze", "chunk", "unbind", "split"):
        return False
    if operation == "split" and any(size.parts() or Mark.LIST in size.marks for size in size_arguments(site)):
        return False
    # Selections leave the last dimension as it is, and `nonzero` has a fixed second one.
    given = site.inputs[1:] if operation in ("squeeze", "unbind") else site.inputs[2:]
    dim = site.keywords.get("dim", given[0] if given else Value())
    is_fixed = dim.constants == {-1} or (dim.constants == {1} and Mark.FOUND in first_input(site).marks)
    return not is_fixed or any(value.may_be(Kind.HOST) for value in site.inputs)


def _python_function(subject: Subject, site: CallSite) -> Obstacle | None:
    node, (package, _, name) = site.node, site.name.rpartition(".")
    is_builtin = package == "builtins"
    if site.name in ("math.ceil", "math.floor") and subject.traits.is_number(node.args[0]):
        return None
    are_integers = all(subject.traits.is_number(n) and subject.traits.category(n) == "int" for n in node.args)
    if is_builtin and name in ("max", "min") and len(node.args) == 2 and are_integers and not node.keywords:
        return None
    if is_builtin and name in contracts.SEQUENCE_BUILTINS and any(map(is_uneven, site.args)):
        advice = "Use `.shape[0]`." if name == "len" else _USE_MASK
        return Obstacle(node, f"`{name}` asks for a length that tensor values decide.", advice)
    compares = is_builtin and name in (contracts.NUMBER_BUILTINS | {"range", "map"}) - {"pow", "divmod"}
    asks = compares and (any(v.holds(DATA) for v in site.args) or is_ranked_by_values(site, subject.facts))
    if site.name in contracts.UNBACKED_PYTHON:
        # An unbacked number is no `int`, and names no attribute.
        asks = (name == "isinstance" and site.args[0].may_be(Kind.HOST)) or _has_text(site)
    elif any(value.holds(UNBACKED) for value in site.inputs) or _has_text(site):
        asks = True
    if asks or reads_number(site):
        return Obstacle(node, f"{quoted(node.func)} needs a tensor's value in Python.")
    return None


def _has_text(site: CallSite) -> bool:
    return any(Mark.TEXT in value.marks for value in site.inputs)


def _list_method(site: CallSite, receiver: Value) -> Obstacle | None:
    if site.operation in ("append", "extend", "copy", "items", "values", "keys", "update"):
        asks = site.operation == "extend" and any(map(is_uneven, site.args))
    elif site.operation in ("get", "pop", "insert", "setdefault"):
        asks = bool(site.args) and (site.args[0].may_be(DATA) or Mark.TEXT in site.args[0].marks)
    else:
        compares = site.operation in ("index", "count", "sort", "remove", "add")
        asks = any(value.holds(DATA if compares else Kind.HOST) for value in (receiver, *site.args))
    return Obstacle(site.node, f"`{site.operation}` needs a tensor's value in Python.") if asks else None


def _unread_callee(subject: Subject, site: CallSite) -> Obstacle | None:
    node, callee = site.node, subject.value(site.node.func)
    if not any(value.holds(UNBACKED) for value in site.inputs):
        return None
    if layers := layers_in(callee):
        is_known = layers <= contracts.UNBACKED_LAYERS
    elif callee.references:  # A class, whose instance only holds what it is given.
        is_known = not any(isinstance(target, External) for target in callee.references)
    else:
        is_known = passes_proxies(site, subject.facts) and not any(v.holds(Kind.HOST) for v in site.inputs)
    reason = f"{quoted(node.func)} may need to know a size or a number that tensor values decide."
    return None if is_known else Obstacle(node, reason, _USE_MASK)


def layers_in(callee: Value) -> set[str]:
    """Return the names of torch's own layers that a call runs, those inside a `Sequential` included."""
    names = torch_layers(callee)
    if "Sequential" in names and callee.element is not None and callee.element.references:
        return names - {"Sequential"} | layers_in(callee.element)
    return names


def _subscript(subject: Subject, node: ast.Subscript) -> Obstacle | None:
    container, key = subject.value(node.value), subject.value(node.slice)
    if Mark.TEXT in key.marks or (not container.may_be(ARRAYS | UNSURE) and is_from_values(key)):
        return Obstacle(node, f"Tensor values pick the item {quoted(node)}.", "Stack the items, and index the stack.")
    if not container.may_be(ARRAYS | UNSURE):
        return None
    for part in index_parts(node):
        value = subject.value(part)
        if isinstance(part, ast.Slice):
            if part.step is not None and subject.value(part.step).may_be(DATA):
                return Obstacle(node, "Tensor values decide the step of this slice.")
            if not isinstance(node.ctx, ast.Load) and tensor_bounds(subject, part):
                return Obstacle(node, "A tensor bounds the slice that is assigned.", "Read it with `.item()`.")
        elif Mark.LIST in value.marks or (value.may_be(Kind.CONTAINER) and value.holds(Kind.HOST)):
            return Obstacle(node, "A list of tensor values is used as an index.", "Index with the tensor itself.")
        elif value.may_be(Kind.HOST) and not container.may_be(ARRAYS | Kind.INPUT):
            return Obstacle(node, f"Tensor values pick the item {quoted(node)}, which may be that of a list.")
        elif value.may_be(Kind.HOST) and part is not node.slice:
            reason = "torch.compile takes a number from a tensor as an index only on its own."
            return Obstacle(node, reason, "Use `select`.", ("compile",))
    return None


def tensor_bounds(subject: Subject, part: ast.Slice) -> list[ast.expr]:
    """Return the bounds of a slice that may be tensors."""
    bounds = [bound for bound in (part.lower, part.upper) if bound is not None]
    return [b for b in bounds if is_from_values(subject.value(b)) and subject.value(b).may_be(ARRAYS | Kind.INPUT)]


def _iteration(subject: Subject, node: ast.For | ast.ListComp | ast.Starred) -> Obstacle | None:
    if isinstance(node, ast.For | ast.Starred):
        iterables = [node.iter if isinstance(node, ast.For) else node.value]
    else:
        iterables = [loop.iter for loop in node.generators]
    if any(is_uneven(subject.value(iterable)) for iterable in iterables):
        advice = "Loop over all that can occur, and mask the result."
        return Obstacle(node, "Tensor values decide the number of iterations.", advice)
    return None


def _assignment(subject: Subject, node: ast.Assign) -> Obstacle | None:
    value = subject.value(node.value)
    if any(isinstance(target, ast.Attribute) for target in node.targets) and value.holds(UNBACKED):
        return Obstacle(node, "A size or a number that tensor values decide is kept beyond the call.")
    # A call that is unpacked, such as `where` or `topk`, gives a tuple.
    is_unpacked = any(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
    is_tuple = isinstance(node.value, ast.Call) and Mark.UNEVEN not in value.marks
    if is_unpacked and is_uneven(value) and not is_tuple:
        return Obstacle(node, "Tensor values decide how many items there are to unpack.", "Index them one by one.")
    return None


def _arithmetic(subject: Subject, node: ast.BinOp | ast.AugAssign) -> Obstacle | None:
    operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
    left, right = map(subject.value, operands)
    if left.may_be(ARRAYS) or right.may_be(ARRAYS):
        return None
    is_sequence = any(side.may_be(Kind.CONTAINER) or Mark.LIST in side.marks or side.names() for side in (left, right))
    if is_sequence:
        numbers = [side for side in (left, right) if Mark.LIST not in side.marks]
        asks = not isinstance(node.op, ast.Add) and any(side.may_be(Kind.HOST) for side in numbers)
    else:
        asks = isinstance(node.op, ast.Pow | ast.LShift | ast.RShift) and right.may_be(Kind.HOST)
    is_float = isinstance(node.op, ast.Div) or "float" in map(subject.traits.category, operands)
    if not asks and is_float and not is_sequence and any(side.only(Kind.HOST) for side in (left, right)):
        reason = f"ONNX would compute {quoted(node)} in float32, and Python uses float64."
        return Obstacle(node, reason, blocks=("onnx",))
    return Obstacle(node, f"{quoted(node)} needs a tensor's value in Python.") if asks else None


def _comparison(subject: Subject, node: ast.Compare) -> Obstacle | None:
    sides = [node.left, *node.comparators]
    operands = [subject.value(side) for side in sides]
    if isinstance(node.ops[0], ast.Is | ast.IsNot):
        has_literal = any(is_constant(side, True) or is_constant(side, False) for side in sides)
        asks = has_literal and any(value.may_be(Kind.HOST) for value in operands)
        reason = f"{quoted(node)} never holds for a flag that is read from a tensor."
        return Obstacle(node, reason, "Test its truth.") if asks else None
    if node in subject.facts.tests:
        return None
    if isinstance(node.ops[0], ast.In | ast.NotIn):
        asks = subject.value(node).may_be(Kind.HOST)
    else:
        has_list = any(Mark.LIST in v.marks or (v.may_be(Kind.CONTAINER) and v.holds(Kind.HOST)) for v in operands)
        asks = has_list or (len(node.ops) > 1 and any(value.may_be(DATA) for value in operands))
    return Obstacle(node, f"{quoted(node)} asks Python to compare tensor values.") if asks else None


def _text(subject: Subject, node: ast.JoinedStr) -> Obstacle | None:
    if any(subject.value(part).may_be(Kind.HOST) for part in node.values):
        return Obstacle(node, "A tensor's value is written into a string.")
    return None


def _keys(subject: Subject, node: ast.Dict | ast.Set | ast.DictComp | ast.SetComp) -> Obstacle | None:
    if isinstance(node, ast.Dict | ast.Set):
        keys = [key for key in (node.keys if isinstance(node, ast.Dict) else node.elts) if key is not None]
    elif (obstacle := _iteration(subject, node)) is not None:  # type: ignore[arg-type]
        return obstacle
    else:
        keys = [node.key if isinstance(node, ast.DictComp) else node.elt]
    if any(subject.value(key).holds(Kind.HOST) for key in keys):
        return Obstacle(node, "A tensor's value is used as a key.")
    return None


_HANDLERS: dict[type, Callable[[Subject, Any], Obstacle | None]] = {
    ast.Call: _call,
    ast.Subscript: _subscript,
    ast.Assign: _assignment,
    ast.Compare: _comparison,
    ast.JoinedStr: _text,
    **dict.fromkeys((ast.For, ast.ListComp, ast.GeneratorExp, ast.Starred), _iteration),
    **dict.fromkeys((ast.BinOp, ast.AugAssign), _arithmetic),
    **dict.fromkeys((ast.Dict, ast.Set, ast.DictComp, ast.SetComp), _keys),
}
