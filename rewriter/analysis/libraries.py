"""The results of operators, built-ins and tensor operations."""

from __future__ import annotations

import ast
import functools

from rewriter.analysis import contracts, helpers, operators
from rewriter.analysis.facts import CallSite
from rewriter.analysis.references import External
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    NOTHING,
    SHAPE,
    STATIC,
    UNKNOWN,
    UNSURE,
    Kind,
    Mark,
    Value,
    container_of,
    join_all,
    reference,
    storage_of,
)

_RANKED = (Kind.RAGGED, Kind.TENSOR, Kind.HOST, Kind.INPUT, Kind.UNKNOWN, Kind.SHAPE)
_STATIC_BUILTINS = contracts.words("isinstance issubclass callable type id hasattr str repr format print setattr")
SIZES = container_of(SHAPE)
GUARDS = contracts.GUARDS | helpers.GUARDS


def combined(*operands: Value) -> Value:
    """Return the result of arithmetic or a comparison."""
    if not all(operand.kind for operand in operands):
        return NOTHING
    kind = next((kind for kind in _RANKED if any(operand.may_be(kind) for operand in operands)), Kind.STATIC)
    deciding = [operand for operand in operands if operand.may_be(kind)]
    if kind is Kind.TENSOR and all(operand.may_be(Kind.SHAPE) for operand in deciding):
        kind |= Kind.SHAPE  # What may be a size stays so, and is not taken for a bound that values decide.
    return Value(kind, fed=any(operand.is_fed() for operand in operands))


def tensor_result(call: CallSite) -> Value:
    """Return the result of a torch function, a tensor's method, or one of torch's own modules."""
    operation, inputs = call.operation, call.inputs
    if operation in contracts.STATIC_FUNCTIONS | contracts.STATIC_MEMBERS or (operation == "type" and len(inputs) < 2):
        return STATIC
    if operation in contracts.SHAPE_FUNCTIONS:
        is_number = operation in ("numel", "nelement") or operation.startswith("sym_") or len(inputs) > 1
        return SHAPE if is_number else SIZES
    sources = inputs
    if operation in contracts.LIKES:
        sources = inputs[1:]
    elif operation in contracts.CASTS:
        sources = inputs[:1]
    result = Value(
        Kind.RAGGED if any(source.holds(Kind.RAGGED) for source in inputs[:1]) else Kind.TENSOR,
        fed=any(source.is_fed() for source in sources) or operation in contracts.SAMPLERS,
        storage=frozenset().union(*(storage_of(value) for value in _shared_inputs(call))),
    )
    result = result.but(marks=Mark.UNIFORM) if operation == "rand" else result
    return container_of(result) if operation in contracts.SEQUENCE_RESULTS else result


def _shared_inputs(call: CallSite) -> tuple[Value, ...]:
    """Return the arguments whose memory the result may share. For a layer, `layer_call` decides."""
    if call.operation in contracts.VIEWS or is_in_place(call.operation) or is_given_inplace(call):
        return call.inputs[:1]
    if "out" in call.keywords:
        return (call.keywords["out"],)
    is_layer = call.operation[:1].isupper()
    return call.inputs if not is_layer and operators.may_alias(call) else ()


def is_in_place(operation: str) -> bool:
    if operation.endswith("__"):
        return operation.strip("_") in contracts.WRITING_OPERATORS
    return operation.endswith("_") and operation != "requires_grad_"


def is_given_inplace(call: CallSite) -> bool:
    """Return whether a torch function is passed its `inplace` argument, by name or by position."""
    position = contracts.INPLACE_POSITIONS.get(call.operation) if call.name.startswith("torch.") else None
    return "inplace" in call.keywords or (position is not None and len(call.args) > position)


def external_result(call: CallSite) -> Value:
    """Return the result of a library's function or class, which is known by its dotted name."""
    name, operation = call.name, call.operation
    if name in GUARDS:
        return STATIC.but(true_under=GUARDS[name], false_under=contracts.EAGER)
    if name == helpers.CAPTURES_SIZES:  # What it guards is a finished form, which no rule may change.
        exporting = contracts.GUARDS[contracts.EXPORTING]
        return STATIC.but(true_under=exporting, false_under=contracts.TRACERS | contracts.EAGER)
    if name in contracts.NEVER_WHEN_TRACED:
        return STATIC.but(false_under=contracts.TRACERS | contracts.EAGER)
    if operation in contracts.LOGGER_FACTORIES:
        return reference(External(contracts.LOGGER))
    if name == "torch.jit.annotate" and len(call.args) == 2:
        return call.args[1]
    if name.startswith(contracts.TREE_MAPS) and len(call.args) > 1:
        return call.args[-1]
    if name.startswith(contracts.STATIC_PREFIXES) and operation not in contracts.TENSOR_PREDICATES:
        return STATIC
    if name.startswith("torch.nn.") and operation[:1].isupper() and operation not in contracts.TENSOR_CLASSES:
        built = reference(External(name, built=True, in_place=_is_built_in_place(call)))
        if operation not in contracts.MODULE_CONTAINERS:
            return built
        members = join_all(part for value in call.inputs for part in value.parts() or (value,))
        return built.but(kind=Kind.STATIC | Kind.CONTAINER, element=members if members.kind else UNKNOWN)
    if name.startswith(contracts.ARRAY_PACKAGES):
        return tensor_result(call)
    if name == "typing.cast" and call.args:
        return call.args[-1]
    if name in ("copy.copy", "copy.deepcopy") and call.args:
        is_shared = name == "copy.copy" and not call.args[0].may_be(Kind.CONTAINER)
        return call.args[0] if is_shared else call.args[0].but(storage=frozenset())
    if name in contracts.DICTIONARIES and call.keywords and "**" not in call.keywords:
        return container_of(join_all([*call.keywords.values(), *(p for given in call.args for p in given.parts())]))
    shared = frozenset().union(*map(storage_of, call.inputs)) if name.startswith(contracts.HOLDING) else frozenset()
    if name.startswith(("math.", "numpy.", "operator.", "builtins.", "os.", *contracts.HOST_RANDOM)):
        if name.startswith("builtins.") and operation in _STATIC_BUILTINS:
            return STATIC
        result = combined(STATIC, *(part for value in call.inputs for part in value.parts() or (value,)))
        return result.but(storage=shared)
    return UNKNOWN.but(fed=any(value.is_fed() for value in call.inputs), storage=shared)


def _is_built_in_place(call: CallSite) -> bool:
    if call.operation in contracts.MODULE_CONTAINERS:
        return bool(call.args) and any(isinstance(r, External) and r.in_place for r in call.args[0].references)
    flags = [value for value in call.args if value.constants == {True} and call.operation in contracts.ACTIVATIONS]
    return bool(flags) or ("inplace" in call.keywords and call.keywords["inplace"].constants != {False})


def method_result(call: CallSite, receiver: Value) -> Value:
    """Return the result of a method whose source is not read."""
    operation = call.operation
    if operation.startswith("get_") and operation not in contracts.STATIC_MEMBERS:
        return UNKNOWN  # A cache, whatever its annotation says.
    methods = operators.METHODS if receiver.fed else contracts.TENSOR_METHODS
    if receiver.may_be(ARRAYS) or (receiver.may_be(UNSURE) and operation in methods):
        return tensor_result(call)
    if operation in contracts.SHAPE_FUNCTIONS | contracts.STATIC_MEMBERS:
        return tensor_result(call)
    if receiver.only(Kind.STATIC | Kind.NONE) and not any(value.holds(DATA | UNSURE) for value in call.inputs):
        return STATIC
    return UNKNOWN.but(fed=any(value.is_fed() for value in call.inputs))


def attribute_result(owner: Value, name: str) -> Value:
    """Return the value of an attribute of an object whose class is not read."""
    if name == "shape":
        return SIZES
    if name in contracts.STATIC_MEMBERS or owner.only(Kind.STATIC | Kind.SHAPE | Kind.NONE):
        return STATIC
    if name in contracts.TENSOR_ATTRIBUTES and owner.may_be(ARRAYS):
        return Value(owner.kind & ARRAYS, fed=owner.fed, storage=owner.storage)
    if name in contracts.TENSOR_ATTRIBUTES - {"values", "indices"} and owner.may_be(Kind.INPUT):
        return Value(Kind.INPUT, fed=True, storage=owner.storage)
    return UNKNOWN.but(fed=owner.is_fed(), storage=owner.storage if owner.only(Kind.UNKNOWN) else frozenset())


@functools.lru_cache(maxsize=4096)
def declared(annotation: ast.expr | None) -> Value:
    """Return what a parameter's annotation says of its value."""
    if annotation is None:
        return NOTHING
    text = ast.unparse(annotation)
    names = set(text.translate(str.maketrans("[].,|'\"", "       ")).split())
    tensors = Value(Kind.TENSOR, fed=True) if names & contracts.TENSOR_CLASSES else NOTHING
    tensors = tensors.but(marks=Mark.MASK) if "BoolTensor" in names else tensors
    numbers = STATIC if names & contracts.words("int float bool str dtype device") else NOTHING
    value = join_all([tensors, numbers])
    if {name.lower() for name in names} & contracts.words("list tuple dict sequence mapping size"):
        value = container_of(value if value.kind else UNKNOWN)
    elif not value.kind:
        return NOTHING
    return value.but(kind=value.kind | Kind.NONE) if names & {"Optional", "None"} else value
