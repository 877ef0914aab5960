"""Writes a check of tensor values as `torch._assert_async` or `torch._check`, beside the one that eager mode keeps."""

from __future__ import annotations

import ast
from typing import Any

from rewriter.analysis import contracts
from rewriter.engine.code import Moved, Replace, call, chained, expression, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import Condition, NoPlainForm, condition_of, split_settings
from rewriter.transforms.branches.logic import negated
from rewriter.transforms.traced_forms import beside, if_chain


def plain_check(subject: Subject, node: ast.If | ast.Assert, must_hold: bool, message: Any) -> Replace | None:
    """Return the traceable check, or `None` where its test needs the emulator.

    With `must_hold`, the input is rejected where the test is false, and else where it is true.
    """
    try:
        if not subject.is_torch_only:
            return _with_helper(subject, node, must_hold, message)
        return _with_library(subject, node, must_hold) or _with_torch(subject, node, must_hold, message)
    except NoPlainForm:
        return None


def _with_helper(subject: Subject, node: ast.If | ast.Assert, must_hold: bool, message: Any) -> Replace:
    test = node.test
    if operand := negated(test):
        test, must_hold = operand, not must_hold
    code = call("{rt}.assert_true" if must_hold else "{rt}.assert_false", condition_of(subject, [test]).code, message)
    return Replace(node.test, code if test is node.test else expression("not {code}", code=code))


def _with_torch(subject: Subject, node: ast.If | ast.Assert, must_hold: bool, message: Any) -> Replace:
    outermost, tests = _enclosing_tests(subject, node)
    settings = [part for test in tests for part in split_settings(subject, test)[0]]
    rejecting = [part for test in tests for part in split_settings(subject, test)[1]]
    if must_hold:
        own: list[ast.expr] = [ast.UnaryOp(ast.Not(), node.test)]
    else:
        more, own = split_settings(subject, node.test)
        settings += more
    check = _assertion(condition_of(subject, [*rejecting, *own], holds=False), message)
    traced = if_chain([(chained(" and ", settings), check)]) if settings else check
    if not isinstance(node, ast.If) or not node.orelse:
        return Replace(outermost, beside(subject, outermost, traced, subject.tracing))
    # The arm that does not raise runs in both modes, so it moves behind the check.
    raising, rest = (node.orelse, node.body) if must_hold else (node.body, node.orelse)
    rejects = expression("not ({test})", test=node.test) if must_hold else node.test
    return Replace(node, [if_chain([(subject.tracing, traced), (rejects, Moved(raising, {}))]), Moved(rest, {})])


def _enclosing_tests(subject: Subject, node: ast.If | ast.Assert) -> tuple[ast.stmt, list[ast.expr]]:
    """Return the outermost branch on tensor values that holds only this check, and the tests on the way to it."""
    outermost: ast.stmt = node
    tests: list[ast.expr] = []
    has_else = isinstance(node, ast.If) and bool(node.orelse)
    while not has_else and isinstance(parent := subject.parent(outermost), ast.If):
        if parent.body != [outermost] or parent.orelse or not subject.decides(parent.test):
            break
        outermost, tests = parent, [parent.test, *tests]
    return outermost, tests


def _assertion(condition: Condition, message: Any) -> Any:
    if condition.is_tensor:
        return statements("torch._assert_async({test}, {message})", test=condition.as_tensor(), message=message)
    return statements("torch._check({test}, lambda: {message})", test=condition.code, message=message)


def _with_library(subject: Subject, node: ast.If | ast.Assert, must_hold: bool) -> Replace | None:
    """Use the repository's own helper for checks. It serves compile and export, and fails under ONNX."""
    if contracts.UPSTREAM_CHECK not in subject.options.library_helpers or "onnx" in subject.options.tracers:
        return None
    match node:
        case ast.If(body=[ast.Raise(ast.Call(ast.Name(error), [message], []), None)], orelse=[]) if not must_hold:
            is_text = isinstance(message, (ast.Constant, ast.JoinedStr)) and error in contracts.PLAIN_ERRORS
            parent = subject.parent(node)
            if not is_text or (isinstance(parent, ast.If) and subject.decides(parent.test)):
                return None
            lazy = message if isinstance(message, ast.Constant) else expression("lambda: {text}", text=message)
            condition = condition_of(subject, [node.test], holds=False)
            kind = None if error == "ValueError" else error
            check = call(contracts.UPSTREAM_CHECK, condition.code, lazy, error_type=kind)
            return Replace(node, statements("{check}", check=check))
    return None
