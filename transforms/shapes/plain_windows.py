"""The plain form of a branch that pads to a whole number of windows, or cuts that padding off again."""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from rewriter.analysis.effects import is_log_call
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.engine.code import Change, Moved, Replace, Template, expression, literal, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.shapes.sizes import EXPORTS, sliced_axis, wants_plain_form
from rewriter.transforms.spellings import variables_in
from rewriter.transforms.traced_forms import beside

# Export guards on whether a slice takes every row, and follows a division into windows only in this spelling.
_ROWS = "{tensor} = {tensor}.index_select({axis}, torch.arange({rows}, device={tensor}.device))"
_MISSING = "({length} + {window} - 1) // {window} * {window} - {length}"


@dataclasses.dataclass(frozen=True)
class _Remainder:
    """A variable that is zero where a length is a multiple of a window."""

    name: str
    length: ast.expr
    window: ast.expr
    is_missing: bool
    """Whether it counts the rows that the last window lacks, and not those that it has."""
    line: int

    def missing_rows(self) -> Template:
        return expression(_MISSING, length=self.length, window=self.window)


def plain_windows(subject: Subject, node: ast.AST) -> Change | None:
    """Return an exported form without the branch: it pads or cuts by nothing where the test is false."""
    if not isinstance(node, ast.If) or node.orelse or (remainder := _tested(subject, node.test)) is None:
        return None
    if any(isinstance(statement, ast.If) for statement in node.body):
        return _optional_inputs(subject, remainder, node)
    if not wants_plain_form(subject):
        return None
    forms = [_padded(subject, remainder, statement) or _cut(subject, remainder, statement) for statement in node.body]
    return Replace(node, beside(subject, node, forms, EXPORTS)) if all(forms) else None


def _optional_inputs(subject: Subject, remainder: _Remainder, node: ast.If) -> Change | None:
    """Return that form for a branch that pads each given input. A part that does more than pad keeps the test."""
    is_rebound = remainder.name in assigned_names([node])
    if is_rebound or not remainder.is_missing or not _still_holds(subject, remainder, node):
        return None
    forms: list[Any] = [statements("{name} = {missing}", name=remainder.name, missing=remainder.missing_rows())]
    for statement in node.body:
        test, body = None, [statement]
        if isinstance(statement, ast.If) and not statement.orelse:
            test, body = statement.test, statement.body
        if all(isinstance(part, ast.Expr) and is_log_call(subject.facts, part.value) for part in body):
            continue
        if all(_padded(subject, remainder, part) for part in body):
            forms.append(Moved([statement], dict(_by_own_length(remainder, part) for part in body), False))
        elif isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.IsNot):
            both = expression("{test} and {pads}", test=test, pads=node.test)
            forms.append(Moved([statement], {test: both}, with_comments=False))
        else:
            return None
    return Replace(node, beside(subject, node, forms, EXPORTS))


def _by_own_length(remainder: _Remainder, statement: Any) -> tuple[ast.expr, Any]:
    """Return a pad's amount, and a form of it from which export learns that the inputs have one length."""
    tensor, amounts = statement.value.args[:2]
    place = list(map(ast.unparse, amounts.elts)).index(remainder.name)
    size = expression("{tensor}.shape[{axis}]", tensor=tensor, axis=literal(-1 - place // 2))
    code = "{length} + {missing} - {size} if {size} == {length} else {missing}"
    return amounts.elts[place], expression(code, length=remainder.length, missing=remainder.name, size=size)


def _tested(subject: Subject, test: ast.expr) -> _Remainder | None:
    """Return the remainder that `test` compares with zero."""
    match test:
        case ast.Compare(left, [ast.NotEq() | ast.Gt()], [ast.Constant(0)]):
            test = left
    match subject.traits.definitions(test) if isinstance(test, ast.Name) else []:
        case [ast.BinOp(dividend, ast.Mod(), window) as source]:
            name = ast.unparse(test)
        case _:
            return None
    match dividend:
        case ast.UnaryOp(ast.USub(), length):
            return _Remainder(name, length, window, True, source.lineno)
        case ast.BinOp(whole, ast.Sub(), ast.BinOp(length, ast.Mod(), divisor)):
            is_same = ast.dump(whole) == ast.dump(divisor) == ast.dump(window)
            return _Remainder(name, length, window, True, source.lineno) if is_same else None
    return _Remainder(name, dividend, window, False, source.lineno)


def _padded(subject: Subject, remainder: _Remainder, statement: ast.stmt) -> Any:
    """Return the exported form of a statement that pads by the remainder, and `None` for any other."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call(function, [ast.Name(padded), ast.Tuple(amounts), *_])):
            if name != padded or subject.facts.external(function) != "torch.nn.functional.pad":
                return None
        case _:
            return None
    amounts = [amount for amount in amounts if ast.unparse(amount) != "0"]
    wanted = remainder.name if remainder.is_missing else f"{ast.unparse(remainder.window)} - {remainder.name}"
    if list(map(ast.unparse, amounts)) != [wanted] or not _still_holds(subject, remainder, statement):
        return None
    return Moved([statement], {amounts[0]: remainder.missing_rows()}, with_comments=False)


def _still_holds(subject: Subject, remainder: _Remainder, statement: ast.stmt) -> bool:
    """Return whether the variables that the remainder was computed from are as they were."""
    names = read_names([remainder.length, remainder.window])
    stores = variables_in([subject.node], ast.Store)
    is_in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer in subject.ancestors(statement))
    later = [n for n in stores if n.id in names and n.lineno >= remainder.line]
    return not any(is_in_loop or node.lineno < statement.lineno for node in later)


def _cut(subject: Subject, remainder: _Remainder, statement: ast.stmt) -> Any:
    """Return the exported form of a statement that cuts the padding off, and `None` for any other."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Subscript(ast.Name(cut)) as value) if name == cut:
            axis, stop = sliced_axis(value) or (0, None)
        case _:
            return None
    parts = {"tensor": name, "axis": literal(axis), "rest": remainder.name, "stop": stop}
    if stop is not None and ast.unparse(stop) == f"-{remainder.name}":
        return statements(_ROWS, rows=expression("{tensor}.shape[{axis}] - {rest}", **parts), **parts)
    if not isinstance(stop, ast.Name) or stop.id != ast.unparse(remainder.length):
        return None
    excess = subject.fresh("excess")
    code = "{excess} = torch.sym_min({rest}, 1) * torch.sym_max({tensor}.shape[{axis}] - {stop}, 0)\n" + _ROWS
    rows = expression("{tensor}.shape[{axis}] - {excess}", excess=excess, **parts)
    return statements(code, rows=rows, excess=excess, **parts)
