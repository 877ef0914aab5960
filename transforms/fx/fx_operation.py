from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis import contracts, fx_proxies
from rewriter.analysis.facts import CallSite
from rewriter.analysis.libraries import is_in_place
from rewriter.analysis.syntax import attribute_of, name_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.code import Replace, call, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, Symbolic, call_sites, helper_name

_AUGMENTED = {
    ast.Add: "+=",
    ast.Sub: "-=",
    ast.Mult: "*=",
    ast.Div: "/=",
    ast.FloorDiv: "//=",
    ast.Mod: "%=",
    ast.Pow: "**=",
    ast.BitAnd: "&=",
    ast.BitOr: "|=",
    ast.BitXor: "^=",
}


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("return x + self.table[: x.shape[1]]", 'self.register_buffer("table", torch.arange(64.0))'),
        Example("y = torch.zeros(len(x), 4)\ny[:, 0] = torch.finfo(x.dtype).eps\nreturn x + y"),
        Example("y = x * 2\nview = y[0]\nview += 1\nreturn nn.Softmax(dim=1)(y)"),
        Example("total = torch.zeros(4)\ntotal.add_(x.sum(0))\nreturn total * 1"),
    ],
    leaves=[Example("return x[:, : x.shape[1] // 2].reshape(x.shape[0], -1)")],
)
def fx_operation(subject: Subject) -> Outcomes:
    """Operations that an fx proxy cannot record become nodes: slicing a buffer, `finfo`, `len`, writes in place.

    So do those that torch.fx would get wrong in silence: `+=` on a tensor, a random draw of fixed size, and a new
    tensor of fixed size that is then changed.
    """
    symbolic = Symbolic.of(subject)
    for subscript in subject.find(ast.Subscript):
        if _needs_operand(subject, symbolic, subscript):
            yield _wrapped(subscript.value, "fx_operand", "torch.fx cannot record this subscript.")
    changed = set(_changed_names(subject))
    for site in call_sites(subject):
        if not helper_name(site.node) and not helper_name(site.node.func):
            yield from _call(subject, symbolic, site, changed)
    for update in subject.find(ast.AugAssign):
        target, symbol = update.target, _AUGMENTED.get(type(update.op))
        if isinstance(target, ast.Name) and symbol and subject.value(target).may_be(ARRAYS):
            value = call("{rt}.fx_operate", target.id, literal(symbol), update.value)
            code = statements("{name} = {value}", name=target.id, value=value)
            yield Edit(update, f"torch.fx would record `{symbol}` as a new tensor.", [Replace(update, code)])


def _wrapped(node: ast.expr, helper: str, reason: str, **keywords: object) -> Edit:
    return Edit(node, reason, [Replace(node, call(f"{{rt}}.{helper}", node, **keywords))])


def _needs_operand(subject: Subject, symbolic: Symbolic, node: ast.Subscript) -> bool:
    owner, index = subject.value(node.value), subject.value(node.slice)
    if helper_name(node.value) == "fx_operand" or index.names() or isinstance(node.ctx, ast.Del):
        return False
    if isinstance(node.ctx, ast.Store) and owner.may_be(ARRAYS | UNSURE):
        return True
    if owner.may_be(Kind.CONTAINER):
        return symbolic.may_be_number(node.slice)
    return (
        owner.may_be(ARRAYS | UNSURE) and not symbolic.is_input_tensor(node.value) and symbolic.may_be_size(node.slice)
    )


def _changed_names(subject: Subject) -> Iterator[str]:
    for node in subject.effects(subject.node.body).mutated:
        yield from (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))


def _call(subject: Subject, symbolic: Symbolic, site: CallSite, changed: set[str]) -> Iterator[Edit]:
    """Yield the edit that makes torch.fx record this call, if it needs one."""
    node, name = site.node, site.name
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    reason = f"torch.fx cannot record `{site.operation}` here."
    if name == "builtins.len":
        if node.args and (symbolic.may_be_sequence(node.args[0]) or symbolic.is_input_tensor(node.args[0])):
            yield Edit(node, reason, [Replace(node.func, call("{rt}.fx_function", node.func))])
    elif name in fx_proxies.RECORDED_BUILTINS:
        items = [a.elt if isinstance(a, (ast.GeneratorExp, ast.ListComp, ast.SetComp)) else a for a in arguments]
        is_traced = any(symbolic.may_be_size(item) or subject.value(item).holds(ARRAYS) for item in items)
        if is_traced and "key" not in site.keywords:
            yield _wrapped(node.func, "fx_function", reason)
    elif _may_be_unregistered_layer(subject, symbolic, node.func):
        yield _wrapped(node.func, "fx_function", "torch.fx has no name for a layer that is not part of the model.")
    elif name.startswith("torch.") and not name.startswith(contracts.STATIC_PREFIXES):
        dispatches = any(symbolic.is_input_tensor(a) and subject.value(a).only(ARRAYS | Kind.NONE) for a in arguments)
        if (dispatches and site.operation != "tensor") or (site.operation[:1].isupper() and name != "torch.Size"):
            return
        if site.operation in contracts.SAMPLERS or _is_changed_later(subject, node, changed):
            yield _wrapped(node.func, "fx_function", "torch.fx would keep the result as a constant.", always="True")
        elif any(map(symbolic.may_be_size, arguments)) or (
            site.operation == "tensor" and site.args and site.args[0].is_fed()
        ):
            yield _wrapped(node.func, "fx_function", reason)
    elif not name and isinstance(node.func, ast.Attribute) and not helper_name(owner := node.func.value):
        is_real = subject.value(owner).may_be(ARRAYS) and not symbolic.is_input_tensor(owner)
        if is_real and _is_changed_later(subject, node, changed):
            yield _wrapped(owner, "fx_operand", "torch.fx would make this call once, as it traces.", always="True")
        elif is_real and any(
            symbolic.may_be_size(a) or (is_in_place(site.operation) and symbolic.may_be_tensor(a)) for a in arguments
        ):
            yield _wrapped(owner, "fx_operand", reason)


def _is_changed_later(subject: Subject, node: ast.Call, changed: set[str]) -> bool:
    """Return whether a new tensor is changed in place, at once or under the name that its statement gives it."""
    if subject.facts.calls[node].operation not in fx_proxies.NEW_TENSORS:
        return False
    statement = subject.statement_of(node)
    is_named = isinstance(statement, ast.Assign) and any(name_of(target) in changed for target in statement.targets)
    return is_named or is_in_place(attribute_of(subject.parent(node)))


def _may_be_unregistered_layer(subject: Subject, symbolic: Symbolic, callee: ast.expr) -> bool:
    """Return whether it is a layer that `forward` builds, takes from a table that builds it, or finds in a global."""
    targets = subject.value(callee).references
    is_layer = any(getattr(target, "is_module", False) or getattr(target, "built", False) for target in targets)
    if isinstance(callee, ast.Subscript):
        is_table = isinstance(callee.value, ast.Name) and _is_global(subject, callee.value)
        return is_table and not subject.facts.callees.get(subject.parent(callee))
    if isinstance(callee, ast.Name):
        return is_layer and (_is_global(subject, callee) or symbolic.defined_as(callee, _is_call))
    return is_layer and _is_call(callee)


def _is_global(subject: Subject, name: ast.Name) -> bool:
    return name.id not in subject.facts.before.get(subject.statement_of(name), ())


def _is_call(node: ast.expr) -> bool:
    return isinstance(node, ast.Call)
