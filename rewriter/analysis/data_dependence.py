"""Where tensor values become Python values (`HOST`) or shapes (`RAGGED`), and how those spread.

The interpreter hands every expression's value to `refined`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable

from rewriter.analysis import contracts
from rewriter.analysis.facts import CallSite, Facts
from rewriter.analysis.host_reads import (
    first_input,
    fixed_width,
    is_emulator_call,
    is_of_tensor,
    makes_ragged,
    reads_number,
    selects_by_value,
    size_arguments,
)
from rewriter.analysis.references import Instance, classes_of, is_built, runs_torch_code
from rewriter.analysis.syntax import is_negation, keyword_of, owner_of
from rewriter.analysis.values import (
    ARRAYS,
    DATA,
    HOST,
    NO_KIND,
    NO_MARK,
    NOTHING,
    NUMBERS,
    STATIC,
    UNSURE,
    Kind,
    Mark,
    Value,
    container_of,
    join,
    map_parts,
    tuple_of,
)

_PROXY_MARKS = Mark.UNEVEN | Mark.MEMBER | Mark.TEXT
UNBOUNDED_LENGTH = Mark.UNEVEN | Mark.LONG


def reads_values(call: CallSite) -> bool:
    """Return whether this call, as written, takes values out of the graph or gives a shape that they decide."""
    function = call.node.func
    if is_emulator_call(function) or is_emulator_call(owner_of(function)):
        return False
    first = first_input(call)
    return (reads_number(call) or makes_ragged(call)) and first.may_be(ARRAYS | UNSURE)


def is_uneven(value: Value) -> bool:
    """Return whether tensor values may decide the length of this sequence."""
    return Mark.UNEVEN in value.marks or value.may_be(Kind.RAGGED)


def is_proxy(value: Value) -> bool:
    """Return whether, while tracing, `value` may be or hold one of the runtime's proxies."""
    return value.holds(Kind.HOST | Kind.RAGGED) or any(part.marks & _PROXY_MARKS for part in (value, *value.parts()))


def follows_values(value: Value) -> bool:
    """Return whether tensor values decide a number or a shape in `value`, or whether a part of it is `None`."""
    return is_proxy(value) or bool(value.optional) or any(map(follows_values, value.parts()))


def made_plain(value: Value) -> Value:
    """Return what `value` is where no tensor value has become a number or a shape."""
    kind = value.kind & ~(Kind.HOST | Kind.RAGGED)
    kind |= Kind.TENSOR if value.may_be(Kind.RAGGED) else NO_KIND
    kind |= Kind.STATIC if value.may_be(Kind.HOST) else NO_KIND
    plain = value.but(kind=kind, marks=value.marks & (Mark.MASK | Mark.UNIFORM), optional=frozenset())
    return map_parts(plain, made_plain)


def marked(value: Value, marks: Mark) -> Value:
    return value.but(marks=value.marks | marks) if marks and value.kind else value


def _marks_of(values: Iterable[Value], wanted: Mark) -> Mark:
    found = NO_MARK
    for value in values:
        found |= value.marks & wanted
    return found


def _as_kind(value: Value, kind: Kind) -> Value:
    """Return `value` with its tensors turned into `kind`."""
    if value.may_be(ARRAYS | UNSURE) and not value.parts():
        return value.but(kind=value.kind & ~(ARRAYS | UNSURE) | kind, fed=value.fed or kind is Kind.RAGGED)
    return map_parts(value, lambda part: _as_kind(part, kind))


def refined(node: ast.expr, value: Value, facts: Facts) -> Value:
    """Return the value of an expression, with the kinds and marks that tensor values give it."""
    if not value.kind:
        return value
    if isinstance(node, ast.Call) and node in facts.calls:
        return _call(facts.calls[node], value, facts)
    if isinstance(node, ast.Subscript):
        return _subscript(node, value, facts)
    if isinstance(node, ast.Attribute):
        return _attribute(facts.value(node.value), node.attr, value)
    if isinstance(node, (ast.Compare, ast.BinOp, ast.UnaryOp)):
        return _operator(
            node, value, [facts.value(part) for part in ast.iter_child_nodes(node) if part in facts.values]
        )
    if isinstance(node, ast.JoinedStr):
        return marked(value, Mark.TEXT) if any(facts.value(part).may_be(DATA) for part in node.values) else value
    if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        tests = [test in facts.tests for loop in node.generators for test in loop.ifs]
        uneven = any(tests) or any(is_uneven(facts.value(loop.iter)) for loop in node.generators)
        long = _marks_of([facts.value(loop.iter) for loop in node.generators], Mark.LONG)
        return marked(value, Mark.UNEVEN | long) if uneven else value
    return value


def _operator(node: ast.Compare | ast.BinOp | ast.UnaryOp, value: Value, operands: list[Value]) -> Value:
    if value.may_be(Kind.CONTAINER):
        value = join(value, container_of(HOST)) if any(Mark.LIST in side.marks for side in operands) else value
        return marked(value, _marks_of(operands, Mark.UNEVEN | Mark.LIST))
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
        return HOST if operands[-1].holds(Kind.HOST) or Mark.UNEVEN in operands[-1].marks else value
    if not value.may_be(DATA | UNSURE) or is_negation(node):
        return value
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
        return value
    marks = _marks_of(operands, Mark.MEMBER)
    if value.may_be(Kind.HOST):
        marks |= _marks_of(operands, Mark.NUMPY | Mark.UNEVEN)
        marks |= Mark.SIZE if _are_sizes(operands) else NO_MARK
    if isinstance(node, ast.Compare) or isinstance(node.op, ast.Invert):
        marks |= Mark.MASK
    elif isinstance(node.op, (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Mult)):
        is_mask = [Mark.MASK in side.marks for side in operands]
        marks |= Mark.MASK if (all if isinstance(node.op, ast.Mult) else any)(is_mask) else NO_MARK
    return marked(value, marks)


def _attribute(owner: Value, name: str, value: Value) -> Value:
    if name in contracts.STATIC_MEMBERS:
        return value
    if name == "shape" and (owner.may_be(Kind.RAGGED) or Mark.UNEVEN in owner.marks):
        return container_of(marked(HOST, Mark.SIZE))
    if Mark.NUMPY in owner.marks and name == "T":
        return owner
    if Mark.NUMPY in owner.marks and name == "size" and is_uneven(owner):
        return marked(HOST, Mark.SIZE)
    return marked(value, owner.marks & Mark.MASK) if name in contracts.TENSOR_ATTRIBUTES else value


def _subscript(node: ast.Subscript, value: Value, facts: Facts) -> Value:
    container, index = facts.value(node.value), facts.value(node.slice)
    is_slice, selects = isinstance(node.slice, ast.Slice), selects_by_value(node, facts)
    by_data = index.holds(DATA) or Mark.TEXT in index.marks
    if container.may_be(Kind.CONTAINER) and not container.may_be(DATA):
        if is_slice:
            return marked(value, Mark.UNEVEN if by_data else container.marks & Mark.UNEVEN)
        if by_data or Mark.UNEVEN in container.marks:
            return picked_by_values(value)
        return marked(value, container.marks & Mark.FOUND)
    if container.may_be(Kind.HOST) and not container.may_be(ARRAYS):
        stays = container.marks & (
            Mark.NUMPY | Mark.MASK | (Mark.UNEVEN if is_slice or Mark.NUMPY in container.marks else NO_MARK)
        )
        return marked(HOST, stays | (Mark.UNEVEN if selects or is_uneven(index) else NO_MARK))
    if Mark.NUMPY in index.marks and container.only(NUMBERS):  # A NumPy table, indexed by an array.
        return marked(HOST, Mark.NUMPY | index.marks & Mark.UNEVEN)
    if container.may_be(ARRAYS | UNSURE) and (selects or any(is_uneven(part) for part in (index, *index.parts()))):
        value = _as_kind(value, Kind.RAGGED)
    return marked(value, container.marks & (Mark.MASK | Mark.FOUND | Mark.MEMBER))


def picked_by_values(value: Value) -> Value:
    """Return what an item of a Python container is when tensor values pick it."""
    if not value.may_be(NUMBERS) or value.references:
        return map_parts(value, picked_by_values)
    if value.names():
        return marked(value, Mark.TEXT)
    return value.but(kind=value.kind | Kind.HOST, constants=None, fed=True)


def iteration_result(iterable: Value) -> Value | None:
    """Return the element that a loop over a tensor, or over values read from one, sees. Else return `None`."""
    if iterable.only(Kind.HOST):
        return marked(HOST, iterable.marks & Mark.NUMPY)
    if not iterable.only(ARRAYS):
        return None
    if Mark.FOUND in iterable.marks:
        # It may be the tuple that `where` gives, so only `loop_element` can drop RAGGED.
        return iterable
    return marked(Value(iterable.kind, fed=iterable.fed, storage=iterable.storage), iterable.marks & Mark.MASK)


def loop_element(iterable: Value, element: Value) -> Value:
    """Return what a `for` statement binds, given the element of what it runs over."""
    if iterable.may_be(Kind.RAGGED) and Mark.FOUND in iterable.marks:
        return Value(Kind.TENSOR, fed=True, marks=Mark.MEMBER)
    return marked(element, Mark.MEMBER) if iterable.may_be(Kind.RAGGED) else element


def _call(site: CallSite, value: Value, facts: Facts) -> Value:
    package, _, operation = site.name.rpartition(".")
    if package == contracts.RUNTIME:
        return value
    if package == "builtins":
        return _builtin(operation, site, value, facts)
    from_data = any(argument.holds(DATA) for argument in site.inputs)
    if site.name.startswith(("math.", "numpy.")):
        if not from_data and not reads_number(site):
            return value
        return _numpy(site) if site.name.startswith("numpy.") else HOST
    receiver = site.receiver or NOTHING
    if site.operation == "format" and receiver.names():
        return marked(STATIC, Mark.TEXT) if from_data else value
    if is_of_tensor(site):
        return _tensor_call(site, value, facts)
    if not site.name and receiver.may_be(Kind.HOST) and not receiver.references:
        return _numpy(site) if Mark.NUMPY in receiver.marks else HOST
    if receiver.may_be(Kind.CONTAINER) and from_data:
        if site.operation in ("index", "count"):
            return HOST
        return (
            picked_by_values(value) if site.operation == "get" and site.args and site.args[0].may_be(DATA) else value
        )
    if any(argument.holds(Kind.RAGGED) for argument in site.args):
        # One of torch's layers, or a callable that is not known: as many rows come out as went in.
        return _as_kind(value, Kind.RAGGED) if passes_proxies(site, facts) else value
    return marked(value, _marks_of(site.inputs, Mark.TEXT))


def passes_proxies(site: CallSite, facts: Facts) -> bool:
    """Return whether a callee whose source is not read is, or probably is, a layer made of torch functions."""
    function = site.node.func
    function = function.args[0] if is_emulator_call(function) else function  # type: ignore[attr-defined]
    references = facts.value(function).references
    if site.name or references:
        return any(is_torch_layer(target) for target in references)
    return not isinstance(function, ast.Attribute) or bool(facts.value(function.value).references)


def is_torch_layer(target: object) -> bool:
    """Return whether `target` is one of torch's own modules, whose source is not read."""
    return is_built(target) or (isinstance(target, Instance) and target.is_module and runs_torch_code(target.cls))


def torch_layers(value: Value) -> set[str]:
    """Return the names of torch's own layers that `value` can be."""
    names = {target.name.rpartition(".")[2] for target in value.references if is_built(target)}
    return names | {cls.__name__ for cls in classes_of(value) if cls.__module__.startswith("torch.nn.")}


def _finds_positions(operation: str, site: CallSite) -> bool:
    """Return whether the call is `nonzero`, `unique`, or another whose result has one row for each hit."""
    return operation in contracts.FINDERS or (operation == "where" and len(site.inputs) == 1)


def _numpy(site: CallSite) -> Value:
    operation, inputs = site.operation, site.inputs
    uneven = Mark.UNEVEN if _finds_positions(operation, site) else _marks_of(inputs, Mark.UNEVEN)
    if operation in contracts.FULL_REDUCTIONS and len(inputs) == 1:
        uneven = NO_MARK
    if operation in ("item", "tolist"):
        return marked(HOST, uneven | Mark.LIST if operation == "tolist" else NO_MARK)
    is_mask = operation in contracts.MASK_MAKERS or operation == "astype" and "bool" in ast.unparse(site.node)
    return marked(HOST, Mark.NUMPY | uneven | (Mark.MASK if is_mask else NO_MARK))


def _tensor_call(site: CallSite, value: Value, facts: Facts) -> Value:
    operation, first = site.operation.rstrip("_"), first_input(site)
    uneven = Mark.UNEVEN if first.may_be(Kind.RAGGED) else NO_MARK
    if operation == "tolist":
        return marked(HOST, Mark.LIST | uneven)
    if operation == "numpy":
        return marked(HOST, Mark.NUMPY | uneven | first.marks & Mark.MASK)
    if reads_number(site) or (operation.startswith("sym_") and any(v.may_be(Kind.HOST) for v in site.inputs)):
        return HOST
    if operation in contracts.SHAPE_FUNCTIONS and first.may_be(Kind.RAGGED):
        return container_of(marked(HOST, Mark.SIZE)) if value.parts() else marked(HOST, Mark.SIZE)
    if not value.holds(ARRAYS | UNSURE):
        return value
    if _is_ragged(site, operation, facts):
        value = _as_kind(value, Kind.RAGGED)
    elif value.holds(Kind.RAGGED):
        value = _as_kind(value, Kind.TENSOR)
    if operation in contracts.SPLITTERS and any(Mark.UNEVEN in size.marks for size in size_arguments(site)):
        return marked(value, UNBOUNDED_LENGTH)
    if _finds_positions(operation, site):
        return marked(value, Mark.FOUND)
    kept = first.marks & (Mark.FOUND | Mark.MEMBER) if operation in contracts.VIEWS else NO_MARK
    return marked(value, kept | (Mark.MASK if _gives_mask(site, operation, first) else NO_MARK))


def _is_ragged(site: CallSite, operation: str, facts: Facts) -> bool:
    """Return whether tensor values decide the shape of a tensor operation's result."""
    if operation == "bincount":
        return "minlength" not in site.keywords and len(site.inputs) < 3
    if operation == "repeat_interleave" and "output_size" in site.keywords:
        return site.keywords["output_size"].may_be(DATA)
    if operation == "arange" and len(site.node.args) > 1 and fixed_width(site.node.args[0], site.node.args[1], facts):
        return False
    if makes_ragged(site):
        return True
    if operation in contracts.FULL_REDUCTIONS and len(site.inputs) == 1:
        return False
    sizes = size_arguments(site)
    if operation in ("view", "reshape") and sizes and "-" not in "".join(map(ast.unparse, site.node.args)):
        return any(value.holds(Kind.RAGGED | Kind.HOST) for value in site.inputs) and not all(
            size.only(NUMBERS) or size.parts() and all(p.only(NUMBERS) for p in size.parts()) for size in sizes
        )
    if operation in ("view_as", "reshape_as", "expand_as"):
        return site.inputs[-1].may_be(Kind.RAGGED)
    inputs = site.inputs[:1] if operation in contracts.INTO_FIRST or site.operation.endswith("_") else site.inputs
    inputs = inputs[1:] if operation.startswith("new_") else inputs
    return any(value.holds(Kind.RAGGED) or Mark.UNEVEN in value.marks for value in inputs)


def _gives_mask(site: CallSite, operation: str, first: Value) -> bool:
    dtypes = [
        ast.unparse(node) for node in (*site.node.args, *(k.value for k in site.node.keywords if k.arg == "dtype"))
    ]
    if operation in contracts.MASK_MAKERS or any(text in ("torch.bool", "bool") for text in dtypes):
        return True
    is_cast = operation in ("to", "type") and any("torch." in text or "dtype" in text for text in dtypes)
    if is_cast or "dtype" in site.keywords or operation not in contracts.KEEP_DTYPE:
        return False
    return any(Mark.MASK in value.marks for value in (first, *first.parts()))


def _builtin(operation: str, site: CallSite, value: Value, facts: Facts) -> Value:
    first = first_input(site)
    uneven = Mark.UNEVEN if any(is_uneven(argument) for argument in site.args) else NO_MARK
    uneven |= _marks_of(site.args, Mark.LONG)
    if operation == "len" and uneven:
        return marked(HOST, Mark.SIZE)
    if operation == "len":
        return STATIC if first.only(Kind.HOST) else value
    if operation in ("int", "float", "bool", "round"):
        return marked(HOST, first.marks & Mark.SIZE) if reads_number(site) else value
    if operation == "str":
        return marked(value, Mark.TEXT) if first.may_be(DATA) else value
    if operation == "range" and value.holds(DATA):
        if _are_sizes(site.args):
            return marked(value, Mark.UNEVEN | Mark.SIZE)
        # The `range` of a loop has rules of its own, which look for a bound in the loop's body.
        return marked(value, Mark.UNEVEN if _heads_a_loop(site.node, facts) else UNBOUNDED_LENGTH)
    if operation == "set" and first.holds(DATA):
        return marked(value, Mark.UNEVEN)
    if operation in ("max", "min", "sorted") and is_ranked_by_values(site, facts):
        return marked(picked_by_values(value), uneven if operation == "sorted" else NO_MARK)
    if operation in ("sum", "next", "max", "min", "any", "all"):
        return picked_by_values(value) if uneven else value
    if operation in ("enumerate", "zip"):
        return marked(picked_by_values(value), uneven) if uneven else value
    return marked(value, uneven) if operation in ("list", "tuple", "reversed", "sorted") else value


def _are_sizes(values: Iterable[Value]) -> bool:
    """Return whether each of the values that tensors decide is a size with a static bound."""
    return all(Mark.SIZE in value.marks or not value.may_be(DATA) for value in values)


def _heads_a_loop(node: ast.Call, facts: Facts) -> bool:
    loops = (ast.For, ast.AsyncFor, ast.comprehension)
    return any(isinstance(loop, loops) and loop.iter is node for loop in ast.walk(facts.function))


def is_ranked_by_values(site: CallSite, facts: Facts) -> bool:
    """Return whether the `key` of `max`, `min` or `sorted` gives tensor values."""
    if (key := keyword_of(site.node, "key")) is None:
        return False
    if isinstance(key, ast.Lambda):
        return facts.value(key.body).holds(DATA | Kind.INPUT)
    if isinstance(key, ast.Attribute) and facts.value(key.value).holds(DATA):
        return True
    return not facts.external(key).startswith("builtins.") and any(value.holds(DATA) for value in site.args)


def groups_of(item: Value, key: Value) -> Value:
    """Return the result of `groupby` over tensor values."""
    item = picked_by_values(item)
    return marked(
        container_of(tuple_of([picked_by_values(key), marked(container_of(item), UNBOUNDED_LENGTH)])), UNBOUNDED_LENGTH
    )
