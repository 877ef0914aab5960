"""Gives export and eager mode a plain body in a function that needs the emulator only for other tracers."""

from __future__ import annotations

import ast
import dataclasses
import re

from rewriter.analysis.liveness import always_leaves, local_names
from rewriter.analysis.program import Program
from rewriter.analysis.syntax import without_docstring
from rewriter.engine.draft import Draft
from rewriter.engine.findings import diff_between
from rewriter.engine.run import Outcome, runtime_alias


def can_combine(general: Outcome, exported: Outcome) -> bool:
    """Return whether the two bodies can stand in one function. They cannot share state that either one sets up."""
    runtime = runtime_alias(general.unit.source.module)
    if exported.setup or any(re.search(rf"{runtime}\.(?!allow_stacking)", statement) for statement in general.setup):
        return False
    decorators = [list(map(ast.unparse, outcome.draft.node.decorator_list)) for outcome in (general, exported)]
    if [text for text in decorators[0] if text != f"{runtime}.torchax_converts_constants"] != decorators[1]:
        return False
    for draft in (general.draft, exported.draft):
        first = _first_statement(draft)
        if first.lineno == draft.node.lineno:
            return False
        # Indenting would change a string of several lines, and a declaration cannot follow a use.
        text = "\n".join(draft.lines[first.lineno - 1 : draft.last])
        declares = any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(draft.node))
        if '"""' in text or "'''" in text or declares:
            return False
    return True


def combined(program: Program, general: Outcome, exported: Outcome, with_fullgraph: bool) -> Outcome:
    """Return the outcome that runs the body of `exported` under export and in eager mode, else that of `general`.

    `with_fullgraph` gives that body to `torch.compile(fullgraph=True)` too.
    """
    outer, inner = general.draft, exported.draft
    start, inner_start = (draft.start_of(_first_statement(draft))[0] for draft in (outer, inner))
    indent, step, origin = outer.indent_at(start), outer.indent_unit, outer.origin(start)
    runtime = runtime_alias(general.unit.source.module)
    block = [(f"{indent}import torch", origin)] if "torch" in local_names(outer.node) else []
    guard = f"{runtime}.captures_sizes()" if with_fullgraph else f"{runtime}.is_exporting()"
    block.append((f"{indent}if {guard} or {runtime}.is_eager():", origin))
    block += [(step + inner.lines[line - 1], inner.origin(line)) for line in range(inner_start, inner.last + 1)]
    if not always_leaves(inner.node.body, (ast.Return, ast.Raise)):
        block.append((f"{indent}{step}return None", origin))
    rows = [(outer.lines[line - 1], outer.origin(line)) for line in range(outer.first, outer.last + 1)]
    rows[start - outer.first : start - outer.first] = block
    draft = Draft.parse([text.rstrip() for text, _ in rows], [line for _, line in rows])
    diff = diff_between(general.unit, draft, general.setup)
    findings = tuple(dataclasses.replace(f, diff=diff) if f.diff else f for f in general.findings)
    facts = program.analyse_again(general.unit, draft.node, draft.origins)
    return dataclasses.replace(general, draft=draft, facts=facts, findings=findings)


def _first_statement(draft: Draft) -> ast.stmt:
    """Return the statement after the docstring, or the docstring where there is no other."""
    return (without_docstring(draft.node) or draft.node.body)[0]
