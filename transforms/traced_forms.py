"""Puts the form that a tracer runs beside the original code, which eager mode keeps."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rewriter.analysis.contracts import EXPORTING, GRAPH_CONTROL, RUNTIME
from rewriter.analysis.data_dependence import is_proxy
from rewriter.engine.code import Moved, Replace, Template, expression, statements
from rewriter.engine.subject import Subject

IN_ONNX = expression("torch.onnx.is_in_onnx_export()")


def _implies(subject: Subject, test: ast.expr, guard: Template) -> bool:
    name = subject.facts.external(test.func) if isinstance(test, ast.Call) else ""
    return name == EXPORTING or guard.text == f"{name}()".replace(RUNTIME, "{rt}")


def is_traced_only(subject: Subject, node: ast.AST, guard: Template) -> bool:
    """Return whether `node` runs only where `guard` is true."""
    chain = [node, *subject.ancestors(node)]
    for inner, outer in itertools.pairwise(chain):
        if isinstance(outer, (ast.If, ast.IfExp)) and _implies(subject, outer.test, guard):
            if inner in (outer.body if isinstance(outer, ast.If) else [outer.body]):
                return True
    return False


def is_fallback(subject: Subject, node: ast.AST) -> bool:
    """Return whether `node` stands in the `else` of a test for a tracer, which has code of its own."""
    chain = [node, *subject.ancestors(node)]
    branches = [
        outer for inner, outer in itertools.pairwise(chain) if isinstance(outer, ast.If) and inner in outer.orelse
    ]
    return any("export" in subject.value(part).true_under for outer in branches for part in ast.walk(outer.test))


def with_real_sizes(subject: Subject, names: Iterable[ast.Name]) -> tuple[Template, list[Template]]:
    """Return the guard for code that uses unbacked sizes, and the statements that give it `names` as real tensors."""
    if subject.is_torch_only:
        return subject.tracing, []
    proxies = dict.fromkeys(name.id for name in names if is_proxy(subject.value(name)))
    return expression("{rt}.captures_sizes()"), [statements("{x} = {rt}.materialize({x})", x=name) for name in proxies]


def has_traced_form(subject: Subject, node: ast.If | ast.IfExp) -> bool:
    """Return whether `node` gives a tracer code of its own that follows tensor values."""
    if not isinstance(node.test, ast.Call) or "export" not in subject.value(node.test).true_under:
        return False
    traced = node.body if isinstance(node, ast.If) else [node.body]
    calls = [inner for part in traced for inner in ast.walk(part) if isinstance(inner, ast.Call)]
    return any(subject.facts.external(call.func) in GRAPH_CONTROL for call in calls)


def beside(subject: Subject, node: ast.stmt, traced: Any, guard: Any, eager: Any = None) -> Any:
    """Return statements that run `traced` under `guard`, and else `eager`, which is `node` unless given."""
    if is_traced_only(subject, node, guard):
        return traced
    if eager is None and isinstance(node, ast.If):
        return if_chain([(guard, traced), *arms_of(subject, node)])
    return if_chain([(guard, traced), (None, eager or Moved([node], {}, with_comments=False))])


def arms_of(subject: Subject, node: ast.If) -> list[tuple[Any, Any]]:
    """Return the test and the body of each part of an `if`, `elif` and `else`."""
    first = [(node.test, Moved(node.body, {}))]
    if node.orelse and isinstance(following := node.orelse[0], ast.If) and subject.draft.is_elif(following):
        return [*first, *arms_of(subject, following)]
    return [*first, (None, Moved(node.orelse, {}))] if node.orelse else first


def if_chain(arms: Sequence[tuple[Any, Any]]) -> Any:
    """Return one `if` statement of these tests and bodies. An arm whose test is `None` is its `else`."""
    lines = []
    parts: dict[str, Any] = {}
    for index, (test, body) in enumerate(arms):
        lines.append("else:" if test is None else f"{'elif' if index else 'if'} {{test{index}}}:")
        lines.append(f"    {{body{index}}}")
        parts |= {f"test{index}": test, f"body{index}": body}
    return statements("\n".join(lines), **parts)


def if_else(test: Any, body: Any, orelse: Any) -> Any:
    """Return an `if` statement, which has an `else` unless `orelse` is empty."""
    has_else = orelse.nodes if isinstance(orelse, Moved) else orelse
    return if_chain([(test, body), (None, orelse)] if has_else else [(test, body)])


def stands_alone(subject: Subject, node: ast.expr) -> bool:
    """Return whether `node` is evaluated once, on every run of a simple statement."""
    statement = subject.statement_of(node)
    chain = [node, *subject.ancestors(node)]
    deferred = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
    is_simple = isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr))
    return is_simple and not any(isinstance(outer, deferred) for outer in chain[1 : chain.index(statement)])


def in_place_of(subject: Subject, node: ast.expr, traced: Any, guard: Any, before: Sequence[Any] = ()) -> Replace:
    """Return the change by which a tracer evaluates `traced` for `node`. `before` needs a node that stands alone."""
    statement = subject.statement_of(node)
    if not before and is_traced_only(subject, node, guard):
        return Replace(node, traced)
    if before or (stands_alone(subject, node) and statement.lineno == statement.end_lineno):
        code = [*before, Moved([statement], {node: traced}, with_comments=False)]
        return Replace(statement, beside(subject, statement, code, guard))
    return Replace(node, expression("{traced} if {guard} else {node}", traced=traced, guard=guard, node=node))
