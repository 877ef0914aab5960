"""The places that a proxy reaches after another rule has made it."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import is_proxy, is_uneven, passes_proxies
from rewriter.analysis.facts import CallSite
from rewriter.analysis.host_reads import is_emulator_call, is_of_tensor
from rewriter.analysis.references import Nested
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind, Mark, Value
from rewriter.engine.code import Replace, call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS
from rewriter.transforms.emulated.sharing import must_be_view
from rewriter.transforms.emulated.sites import candidates, operated_on, wrap

_REASON = "This function is handed a number or a shape that tensor values decide."
_TYPE_TESTS = ("builtins.isinstance", "builtins.type", "torch.is_tensor")
_PROXIES = Kind.HOST | Kind.RAGGED


@rule(
    Stage.VALUES,
    DEFAULT_TRACERS,
    attempt="emulated",
    fixes=[
        Example(
            "return scaled(x, 2 if x.sum() > 0 else 5)",
            outside="def scaled(x, steps):\n    return x * torch.full((), steps)",
        ),
        Example(
            "return x + centre(x[x[:, 0] > -9])",
            outside="def centre(rows):\n    return torch.sum(rows, 0) / len(rows)",
        ),
    ],
    leaves=[Example("steps = 2 if self.training else 5\nreturn x * torch.full((), steps)")],
)
def value_use(subject: Subject) -> Outcomes:
    """A number, list or shape that stays in the graph is passed on wherever code uses it.

    Operators and most tensor methods take such a value as it is. Constructors, subscripts, built-ins and layers get
    `rt.emulate`. What goes to code that is not rewritten gets `rt.materialize`, and a model's results `rt.as_output`:
    both give the real number or size.
    """
    edits = [edit for node in candidates(subject, *_HANDLERS) for edit in _HANDLERS[type(node)](subject, node)]
    # Only where the value comes from is worth a finding, unless that is in another function.
    if edits and subject.draft.origins is None and any(map(is_proxy, subject.unit.arguments.values())):
        edits[0] = dataclasses.replace(edits[0], reason=_REASON, blocks=())
    return edits


def _replace(node: ast.expr, code: Any) -> list[Edit]:
    return [Edit(node, "", [Replace(node, code)])]


def _call(subject: Subject, node: ast.Call) -> list[Edit]:
    site = subject.facts.calls[node]
    if site.name.startswith(f"{contracts.RUNTIME}.") or subject.helper(node.func) == "traced_check":
        return []
    arguments = [*site.args, *site.keywords.values()]
    takes_proxy = any(map(is_proxy, arguments))
    if _needs_wrapper(subject, site, takes_proxy):
        return wrap(node, operated_on(subject, node), "")
    is_read = node in subject.facts.callees or any(isinstance(r, Nested) for r in subject.value(node.func).references)
    if not takes_proxy or site.name.startswith(contracts.PLAIN_PYTHON) or _is_own_container(site):
        return []
    if passes_proxies(site, subject.facts) and not _is_alias_of_apply(subject, node.func):
        # Dynamo cannot tell the type of an autograd function's `apply`, so its class gets the wrapper.
        is_applied = isinstance(node.func, ast.Attribute) and node.func.attr == "apply"
        return wrap(node, node.func.value if is_applied else node.func, "")  # type: ignore[attr-defined]
    if is_read:
        return []
    helper = "as_output" if isinstance(subject.parent(node), ast.Return) else "materialize"
    return _wrap_proxies(subject, node, [*node.args, *node.keywords], helper)


def _wrap_proxies(subject: Subject, at: ast.AST, items: Sequence[ast.AST], helper: str) -> list[Edit]:
    values = [item.value if isinstance(item, (ast.Starred, ast.keyword)) else item for item in items]
    return [edit for value in values if is_proxy(subject.value(value)) for edit in wrap(at, value, "", helper)]


def _is_alias_of_apply(subject: Subject, function: ast.expr) -> bool:
    """Return whether the file binds this name or attribute to the `apply` of what may be an autograd function."""
    if subject.value(function).references:
        return False
    for node in ast.walk(subject.unit.source.module.tree):
        match node:
            case ast.Assign([target], ast.Attribute(attr="apply")) if ast.unparse(target) == ast.unparse(function):
                return True
    return False


def _is_own_container(site: CallSite) -> bool:
    return (
        not site.name
        and site.receiver is not None
        and (site.receiver.may_be(Kind.CONTAINER | Kind.HOST) or bool(site.receiver.names()))
    )


def _needs_wrapper(subject: Subject, site: CallSite, takes_proxy: bool) -> bool:
    """Return whether the call needs `rt.emulate`, since it would not take a proxy or would read a tensor's value."""
    package, _, name = site.name.rpartition(".")
    if site.name in _TYPE_TESTS and site.args:
        return takes_proxy or _may_be_tensor_or_number(subject, site.args[0])
    if package == "builtins":
        if name in contracts.SEQUENCE_BUILTINS:
            return any(map(is_uneven, site.args))
        if name == "range":
            heads_loop = isinstance(subject.parent(site.node), (ast.For, ast.comprehension))
            return any(value.may_be(DATA) for value in site.args) and not heads_loop
        if name == "map":
            return subject.facts.external(site.node.args[0]).startswith("builtins.") and site.args[-1].holds(DATA)
        return takes_proxy and name in contracts.NUMBER_BUILTINS
    if site.name.startswith(("math.", "numpy.")):
        return takes_proxy
    if site.name.startswith("torch.") and site.operation in contracts.FACTORIES and site.args:
        return takes_proxy or site.args[0].may_be(Kind.CONTAINER) and site.args[0].holds(ARRAYS)
    receiver = site.receiver or Value()
    if is_of_tensor(site):
        return takes_proxy or site.operation in contracts.SHAPE_FUNCTIONS and receiver.may_be(Kind.RAGGED)
    if site.name or Mark.NUMPY in receiver.marks or not receiver.may_be(Kind.CONTAINER | Kind.HOST):
        return False
    involves_values = receiver.holds(DATA) or any(value.may_be(DATA) for value in site.args)
    if site.operation == "get":
        return bool(site.args) and site.args[0].may_be(DATA)
    return involves_values and site.operation in ("index", "count", "sort", "item")


def _may_be_tensor_or_number(subject: Subject, value: Value) -> bool:
    """Return whether a branch of this function may have chosen between a tensor and a number."""
    if not (value.may_be(Kind.STATIC | Kind.SHAPE) and value.may_be(ARRAYS | UNSURE)):
        return False
    return any(subject.helper(node) in ("select", "where", "cond") for node in subject.find(ast.Call))


def _subscript(subject: Subject, node: ast.Subscript) -> list[Edit]:
    container, key = subject.value(node.value), subject.value(node.slice)
    if isinstance(node.ctx, ast.Del) or is_emulator_call(node.value) or Mark.NUMPY in container.marks:
        return []
    if not container.may_be(ARRAYS | UNSURE):
        by_value = container.may_be(Kind.HOST) and key.holds(DATA)
        return wrap(node, node.value, "") if by_value or is_uneven(container) else []
    stored = subject.value(node) if isinstance(node.ctx, ast.Store) else Value()
    if not is_proxy(key) and not is_proxy(stored):
        return []
    return wrap(node, node.value, "", "index_as_view" if is_proxy(key) and must_be_view(subject, node) else "emulate")


def _attribute(subject: Subject, node: ast.Attribute) -> list[Edit]:
    if not isinstance(node.ctx, ast.Load):
        return []
    if node.attr in ("data", "real") and subject.value(node.value).may_be(Kind.RAGGED):
        # A proxy has members of its own by these names.
        return _replace(node, call("{rt}.emulate(getattr)", node.value, literal(node.attr)))
    if node.attr == "shape" and subject.value(node.value).may_be(Kind.RAGGED):
        return wrap(node, node.value, "")
    if node.attr == "__class__" and subject.value(node.value).may_be(_PROXIES):
        return _replace(node, call("{rt}.emulate(type)", node.value))
    return []


def _identity(subject: Subject, node: ast.Compare) -> list[Edit]:
    """Rewrite `value is True` and `value is False`. They are the only numbers that code may compare by identity."""
    if _is_eager_exit(subject, node):
        return []
    sides = [node.left, node.comparators[0]]
    for value, flag in (sides, sides[::-1]):
        if isinstance(flag, ast.Constant) and isinstance(flag.value, bool) and subject.value(value).may_be(Kind.HOST):
            same = call("{rt}.identical", value, flag)
            return _replace(node, same if isinstance(node.ops[0], ast.Is) else call("{rt}.negate", same))
    return []


def _is_eager_exit(subject: Subject, test: ast.Compare) -> bool:
    """Return whether this is the `if running is False: break` of `loop-exit`, which must not hold for a proxy."""
    match subject.parent(subject.parent(test)):
        case ast.For(body=[*_, ast.If(last, [ast.Break()], [])]) if last is test:
            return ast.unparse(test.left).startswith("running") and ast.unparse(test).endswith(" is False")
    return False


def _operator(subject: Subject, node: ast.Compare | ast.BinOp) -> list[Edit]:
    """Wrap an operand where need be. Python asks the left one first, and some give a wrong answer for a proxy."""
    sides = [node.left, node.right if isinstance(node, ast.BinOp) else node.comparators[0]]
    left, right = map(subject.value, sides)
    if isinstance(node, ast.Compare) and (len(node.ops) > 1 or isinstance(node.ops[0], (ast.In, ast.NotIn))):
        return []
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
        return _identity(subject, node)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) and (is_proxy(left) or is_proxy(right)):
        return _replace(node, call("{rt}.matmul", node.left, node.right))
    if Mark.NUMPY in right.marks and not left.may_be(DATA) and not isinstance(node.left, ast.Constant):
        return wrap(node, node.left, "") if left.constants is None else []
    if isinstance(node, ast.BinOp):
        return _joined_sizes(subject, node)
    are_lists = any(
        Mark.LIST in side.marks or side.may_be(Kind.CONTAINER) and side.holds(Kind.HOST) for side in (left, right)
    )
    if are_lists and not is_emulator_call(node.left):
        return wrap(node, node.left, "")
    # Dynamo compares a symbolic size with any object of ours by identity, so no size may meet one without a wrapper.
    for own, other in (sides, sides[::-1]):
        is_ours = is_emulator_call(other) or subject.value(other).may_be(_PROXIES)
        is_size = (
            _may_be_size(subject, own, own is node.left)
            or is_emulator_call(other)
            and subject.value(own).may_be(Kind.SHAPE)
        )
        if is_ours and is_size and (edits := wrap(node, own, "")):
            return edits
    return []


def _joined_sizes(subject: Subject, node: ast.BinOp) -> list[Edit]:
    """Make a tuple of a `torch.Size` that is added to proxies. The sum would be a `Size`, which holds only ints."""
    for own, other in ((node.left, node.right), (node.right, node.left)):
        shape = own.value if isinstance(own, ast.Subscript) and isinstance(own.slice, ast.Slice) else own
        match shape:
            case ast.Attribute(attr="shape") | ast.Call(ast.Attribute(attr="size"), []):
                if subject.value(other).only(Kind.CONTAINER) and subject.value(other).holds(Kind.HOST):
                    return [Edit(node, "", [Replace(own, call("tuple", own))])]
    return []


def _may_be_size(subject: Subject, node: ast.expr, comes_first: bool) -> bool:
    value = subject.value(node)
    if value.may_be(ARRAYS) or isinstance(node, ast.Constant) or value.constants is not None and not comes_first:
        return False
    return not value.may_be(DATA) or value.may_be(Kind.SHAPE | UNSURE) or Mark.SIZE in value.marks


def _invert(subject: Subject, node: ast.UnaryOp) -> list[Edit]:
    if isinstance(node.op, ast.Invert) and is_proxy(subject.value(node.operand)):
        return _replace(node, call("{rt}.invert", node.operand))
    return []


def _is_more_than_numbers(value: Value) -> bool:
    uneven = any(part.marks & (Mark.UNEVEN | Mark.NUMPY) for part in (value, *value.parts()))
    return uneven or value.holds(Kind.RAGGED)


def _assign(subject: Subject, node: ast.Assign) -> list[Edit]:
    """Materialize a proxy that is assigned to an attribute, which outlives the trace."""
    stores = any(isinstance(target, ast.Attribute) for target in node.targets)
    if stores and _is_more_than_numbers(subject.value(node.value)):
        return wrap(node, node.value, "", "materialize")
    return []


def _return(subject: Subject, node: ast.Return) -> list[Edit]:
    unit = subject.unit
    if node.value is None or subject.scope_of(node) is not subject.node or not unit.is_root or unit.callers:
        return []
    parts = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
    return _wrap_proxies(subject, node, parts, "as_output")


_HANDLERS: dict[type, Callable[[Subject, Any], list[Edit]]] = {
    ast.Call: _call,
    ast.Subscript: _subscript,
    ast.Attribute: _attribute,
    ast.Compare: _operator,
    ast.BinOp: _operator,
    ast.UnaryOp: _invert,
    ast.Assign: _assign,
    ast.Return: _return,
}
