"""Turns a rule's changes into splices, building the new code with libcst."""

from __future__ import annotations

import ast
import functools
import io
import string
import textwrap
import tokenize
from collections.abc import Sequence
from typing import Any

import libcst as cst

from rewriter.engine.code import Change, Decorate, InsertBefore, Moved, Replace, Template, statements
from rewriter.engine.draft import Draft, Position, Splice
from rewriter.engine.precedence import needs_parentheses

_SLOT = "slot__"
_AMONG_COMMAS = ast.Tuple([], ast.Load())


class Crowded(Exception):
    """A statement shares its line with others. `splices` give each a line of its own."""

    def __init__(self, splices: list[Splice]) -> None:
        self.splices = splices


class Renderer:
    def __init__(self, draft: Draft, runtime: str) -> None:
        self.draft, self.runtime = draft, runtime

    def splice(self, change: Change) -> Splice:
        """Return the splice that makes a change. Raise `Crowded` if its statement shares a line with another."""
        draft = self.draft
        if isinstance(change, Decorate):
            line, indent = change.target.lineno, draft.indent_at(change.target.lineno)
            return Splice((line, 0), (line, 0), f"{indent}@{self.expression_text(change.code)}\n")
        if isinstance(change.target, ast.expr):
            start, end = draft.start_of(change.target), draft.end_of(change.target)
            text = self.expression_text(change.code)
            enclosed = (
                draft.lines[start[0] - 1][: start[1]].endswith("(") and draft.lines[end[0] - 1][end[1] :][:1] == ")"
            )
            if not enclosed and needs_parentheses(draft.parents[change.target], change.target, _parsed(text)):
                text = f"({text})"
            if enclosed and _is_needless_pair(draft, change.target, text):
                start, end = (start[0], start[1] - 1), (end[0], end[1] + 1)
            return Splice(start, end, text)
        block: Sequence[Any] = [change.target] if isinstance(change.target, ast.AST) else change.target
        start, end = self._whole_lines(block)
        indent = draft.indent_at(start[0])
        if isinstance(change, InsertBefore):
            start = self._with_comments(start)
            return Splice(start, start, self.block_text(change.code, indent) + "\n")
        if draft.is_elif(block[0]):  # The new code goes under an `else`, which is built below a placeholder `if`.
            chain = statements("if True:\n    pass\nelse:\n    {new}", new=change.code)
            _, _, text = self.block_text(chain, indent).split("\n", 2)
        else:
            text = self.block_text(change.code, indent)
        if "#" in (old := draft.text_between(start, end)):
            kept = set(_comments(text))
            text = "".join(f"{indent}{comment}\n" for comment in _comments(old) if comment not in kept) + text
        return Splice(start, end, text)

    def expression_text(self, part: Any) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part, (list, tuple)):
            return ", ".join(self._operand(item, _AMONG_COMMAS, None) for item in part) or "()"
        if isinstance(part, Template):
            return cst.Module([]).code_for_node(self._filled(part))
        text = self._source(*_nodes_and_changes(part))
        return f"({text})" if "\n" in text and not _stands_alone(text) else text

    def block_text(self, part: Any, indent: str) -> str:
        body = self._statements(part) or [cst.parse_statement("pass")]
        body[0] = body[0].with_changes(leading_lines=[line for line in body[0].leading_lines if line.comment])
        shell = cst.If(cst.Name("True"), cst.IndentedBlock(body, indent=indent or None))
        module = cst.Module([shell] if indent else body, default_indent=self.draft.indent_unit)
        return (module.code.partition("\n")[2] if indent else module.code).rstrip("\n")

    def _statements(self, part: Any) -> list[Any]:
        if isinstance(part, Template) and not part.is_expression:
            return list(self._filled(part).body)
        if isinstance(part, (list, tuple)):
            return [statement for item in part for statement in self._statements(item)]
        nodes, replacing = _nodes_and_changes(part) if not isinstance(part, (str, Template)) else (None, {})
        if nodes is None or isinstance(nodes, ast.expr):
            return [cst.parse_statement(self.expression_text(part) + "\n")]
        block = [nodes] if isinstance(nodes, ast.stmt) else list(nodes)
        if not block:
            return []
        start, end = self._whole_lines(block)
        splices = [self.splice(Replace(target, code)) for target, code in replacing.items()]
        if not isinstance(part, Moved) or part.with_comments:
            start = self._with_comments(start)
        text = self.draft.text_between(start, end, splices)
        if self.draft.is_elif(block[0]):  # Moved out of its chain, an `elif` opens one of its own.
            indent = self.draft.indent_at(block[0].lineno)
            if text.lstrip().startswith("else:"):
                text = text.split("\n", 1)[1]
            else:
                text = ("\n" + text).replace(f"\n{indent}elif", f"\n{indent}if", 1)[1:]
        return list(cst.parse_module(f"if True:\n{text}\n").body[0].body.body)  # type: ignore[union-attr]

    def _source(self, node: Any, replacing: Any) -> str:
        if node in replacing:
            return self.expression_text(replacing[node])
        splices = [self.splice(Replace(target, code)) for target, code in replacing.items()]
        return self.draft.text_between(self.draft.start_of(node), self.draft.end_of(node), splices)

    def _operand(self, part: Any, parent: ast.AST, slot: ast.AST | None) -> str:
        text = self.expression_text(part)
        if isinstance(part, str) or text.startswith("*") or _is_enclosed(text):
            return text
        return f"({text})" if needs_parentheses(parent, slot, _parsed(text)) else text

    def _filled(self, template: Template) -> Any:
        tree, places = _parse_template(template.text, template.is_expression)
        return tree.visit(_Filler(self, {"rt": self.runtime, **template.parts}, places))

    def _whole_lines(self, block: Sequence[ast.stmt]) -> tuple[Position, Position]:
        draft = self.draft
        start, end = draft.start_of(block[0]), draft.end_of(block[-1])
        line = draft.lines[end[0] - 1]
        if draft.lines[start[0] - 1][: start[1]].strip() or line[end[1] :].lstrip(" \t;")[:1] not in ("", "#"):
            raise Crowded(
                self._onto_own_lines(block[0] if draft.lines[start[0] - 1][: start[1]].strip() else block[-1])
            )
        return (start[0], 0), (end[0], len(line))

    def _onto_own_lines(self, statement: ast.stmt) -> list[Splice]:
        """Return the splices that give each statement in the block of `statement` a line of its own."""
        draft, splices = self.draft, []
        siblings = draft.block_of(statement)
        line, column = draft.start_of(siblings[0])
        header = draft.lines[line - 1][:column].rstrip()
        indent = draft.indent_at(line)
        if header:
            indent = draft.indent_at(getattr(draft.parents[statement], "lineno", line)) + draft.indent_unit
            splices.append(Splice((line, len(header)), (line, column), f"\n{indent}"))
        for left, right in zip(siblings, siblings[1:], strict=False):
            if left.end_lineno == right.lineno:
                splices.append(Splice(draft.end_of(left), draft.start_of(right), f"\n{indent}"))
        return splices

    def _with_comments(self, start: Position) -> Position:
        """Extend a statement's start over the blank lines and comments above it."""
        ends = [n.end_lineno for n in self.draft.parents if isinstance(n, ast.expr) and (n.end_lineno or 0) < start[0]]
        line, floor = start[0], max(filter(None, ends), default=0)
        while line - 1 > floor and self.draft.lines[line - 2].strip()[:1] in ("", "#"):
            line -= 1
        return line, 0


class _Filler(cst.CSTTransformer):
    """Puts the parts of a template in its slots."""

    def __init__(self, renderer: Renderer, parts: dict[str, Any], places: dict[str, Any]) -> None:
        self.renderer, self.parts, self.places = renderer, parts, places

    def _slot(self, node: Any) -> str | None:
        return node.value if isinstance(node, cst.Name) and node.value.startswith(_SLOT) else None

    def _part(self, slot: str) -> Any:
        return self.parts[slot[len(_SLOT) :].rpartition("__")[0]]

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> bool:
        return not (isinstance(node.body[0], cst.Expr) and self._slot(node.body[0].value))

    def leave_SimpleStatementLine(self, original_node: Any, updated_node: Any) -> Any:
        if self.visit_SimpleStatementLine(original_node):
            return updated_node
        return cst.FlattenSentinel(self.renderer._statements(self._part(original_node.body[0].value.value)))

    def visit_Arg(self, node: cst.Arg) -> bool:
        slot = self._slot(node.value)
        return not (slot and node.keyword is None and isinstance(self._part(slot), list))

    def leave_Arg(self, original_node: Any, updated_node: Any) -> Any:
        if self.visit_Arg(original_node):
            return updated_node
        texts = [self.renderer._operand(item, _AMONG_COMMAS, None) for item in self._part(original_node.value.value)]
        return cst.FlattenSentinel(cst.parse_expression(f"f({', '.join(texts)})").args)  # type: ignore[attr-defined]

    def visit_Param(self, node: cst.Param) -> bool:
        return False

    def leave_Param(self, original_node: Any, updated_node: Any) -> Any:
        if not (slot := self._slot(original_node.name)):
            return updated_node
        names = self._part(slot)
        return cst.FlattenSentinel([cst.Param(cst.Name(n)) for n in ([names] if isinstance(names, str) else names)])

    def leave_Lambda(self, original_node: Any, updated_node: Any) -> Any:
        return updated_node.with_changes(whitespace_after_lambda=cst.MaybeSentinel.DEFAULT)

    def leave_Name(self, original_node: Any, updated_node: Any) -> Any:
        if not (slot := self._slot(original_node)):
            return updated_node
        text = self.renderer._operand(self._part(slot), *self.places.get(slot, (ast.Expr(_AMONG_COMMAS), None)))
        return cst.Name(text) if text.isidentifier() else cst.parse_expression(text)


@functools.lru_cache(maxsize=512)
def _parse_template(text: str, is_expression: bool) -> tuple[Any, dict[str, tuple[ast.AST, ast.AST]]]:
    pieces = string.Formatter().parse(textwrap.dedent(text).strip("\n"))
    source = "".join(fixed + (f"{_SLOT}{name}__{i}" if name else "") for i, (fixed, name, _, _) in enumerate(pieces))
    pairs = [(parent, child) for parent in ast.walk(ast.parse(source)) for child in ast.iter_child_nodes(parent)]
    places = {child.id: (parent, child) for parent, child in pairs if isinstance(child, ast.Name)}
    return (cst.parse_expression(source) if is_expression else cst.parse_module(source + "\n")), dict(places)


def _is_needless_pair(draft: Draft, target: ast.expr, text: str) -> bool:
    """Return whether the parentheses around an operand serve no purpose once a call takes its place."""
    parent = draft.parents[target]
    return isinstance(parent, ast.BinOp) and isinstance(target, ast.IfExp) and isinstance(_parsed(text), ast.Call)


def _nodes_and_changes(part: Any) -> tuple[Any, Any]:
    return (part.nodes, part.replacing) if isinstance(part, Moved) else (part, {})


def _parsed(text: str) -> ast.expr:
    return ast.Name("enclosed") if _is_enclosed(text) else ast.parse(f"({text}\n)", mode="eval").body


def _stands_alone(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def _is_enclosed(text: str) -> bool:
    return text.startswith("(") and text.endswith(")") and bool(cst.parse_expression(f"({text})").lpar[1:])


def _comments(text: str) -> list[str]:
    flat = "\n".join(line.lstrip() for line in text.split("\n"))
    return [t.string for t in tokenize.generate_tokens(io.StringIO(flat).readline) if t.type == tokenize.COMMENT]
