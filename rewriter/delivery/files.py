"""Rewrites source files: splices the edited functions, and what `__init__` gains, into each module's text."""

from __future__ import annotations

import ast
import collections
import dataclasses
import difflib
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from rewriter.analysis.construction import REGISTRATION, initialisers_for
from rewriter.analysis.text_world import analyse_text
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.driver import rewrite_program, survey
from rewriter.engine.formatting import formatted
from rewriter.engine.options import Options
from rewriter.engine.run import Outcome, runtime_alias
from rewriter.findings import Finding
from rewriter.sources.module import SourceFunction, SourceModule, flat_statements

_MAX_PASSES = 5


class Rewritten(NamedTuple):
    text: str
    findings: tuple[Finding, ...]
    """Those whose `path` is another file's are blockers in code that this one calls."""


def rewrite_module(module: SourceModule, options: Options, look_elsewhere: bool = True) -> Rewritten:
    """Makes passes until one changes nothing: an edit can change what the analysis knows of other functions."""
    text, findings = one_pass(module, options, look_elsewhere)
    before = module.text
    for _ in range(_MAX_PASSES):
        if text == before:
            return Rewritten(text, findings)
        before = text
        text, later = one_pass(SourceModule(before, module.path, module.name), options, look_elsewhere=False)
        findings = findings if text == before else _merged(findings, later, module, before)
    reason, advice = "The edits do not settle.", "Please report this."
    unsettled = Finding("internal", module.path, 1, 0, "<module>", "refused", reason, advice)
    return Rewritten(text, findings if text == before else (*findings, unsettled))


def _merged(
    findings: tuple[Finding, ...], later: tuple[Finding, ...], module: SourceModule, text: str
) -> tuple[Finding, ...]:
    """Adds the edits of a later pass over `text`, and drops the refusals of functions that have none left."""
    origins = []
    for _, start, end, first, last in difflib.SequenceMatcher(None, module.lines, text.split("\n")).get_opcodes():
        origins += [max(min(start + step + 1, end), 1) for step in range(last - first)]
    edits = [dataclasses.replace(f, line=origins[f.line - 1]) for f in later if f.status == "fixed"]
    cured = {f.function for f in edits} - {f.function for f in later if f.status == "refused"}
    kept = [f for f in findings if f.status != "refused" or f.path != module.path or f.function not in cured]
    return tuple(sorted([*kept, *edits], key=lambda f: (f.path != module.path, f.line * (f.path == module.path))))


def one_pass(module: SourceModule, options: Options, look_elsewhere: bool) -> Rewritten:
    program = analyse_text([module], everything=True)
    outcomes = list(rewrite_program(program, options))
    findings = sorted((finding for outcome in outcomes for finding in outcome.findings), key=lambda f: f.line)
    for part in program.with_borrowed() if look_elsewhere else ():
        units = [unit for unit, _ in part.analysed() if unit.source.module is not module]
        findings += [_elsewhere(finding) for unit in units for finding in survey(part, unit, options)]
    findings = list(dict.fromkeys(findings))
    return Rewritten(with_imports(module, edited_text(module, outcomes, options)), tuple(findings))


def _elsewhere(finding: Finding) -> Finding:
    command = f"rewriter rewrite {shlex.quote(finding.path)} --in-place"
    advice = f"It is in another file: run `{command}`, or `rewriter package` on the model."
    return dataclasses.replace(finding, status="refused", advice=advice) if finding.status == "fixed" else finding


def edited_text(module: SourceModule, outcomes: Iterable[Outcome], options: Options) -> str:
    """The module with its functions edited. It does not import the runtime yet."""
    drafts: dict[SourceFunction, Draft] = {}
    setups: dict[SourceFunction, dict[str, None]] = collections.defaultdict(dict)
    for outcome in (outcome for outcome in outcomes if outcome.unit.source.module is module):
        if outcome.is_edited:
            drafts[outcome.unit.source] = outcome.draft
        for initialiser in filter(None, initialisers_for(outcome.unit)) if outcome.setup else ():
            setups[initialiser] |= dict.fromkeys(outcome.setup)
    for initialiser, added in setups.items():
        drafts[initialiser] = extended(drafts.get(initialiser, Draft.of(initialiser)), list(added), options)
    whole = next((drafts.pop(source) for source in list(drafts) if source.node.body is module.tree.body), None)
    return "\n".join(with_functions(module, {source: draft.own_lines for source, draft in drafts.items()}, whole))


def with_functions(module: SourceModule, new: dict[SourceFunction, list[str]], whole: Draft | None) -> list[str]:
    """`whole` is the file after the JAX rules, which edit it as one and leave the lines of torch functions alone."""
    lines, floor = list(whole.lines if whole else module.lines), len(module.lines) + 1
    for source in sorted(new, key=lambda source: -source.first_line):
        if (last := source.node.end_lineno or 0) < floor:
            shift = whole.origins.index(last) - last if whole and whole.origins else 0
            lines[source.first_line - 1 + shift : last + shift], floor = new[source], source.first_line
    return lines


def extended(draft: Draft, added: list[str], options: Options) -> Draft:
    """The function with the statements in `added` at its end."""
    body = draft.node.body
    indent = draft.indent_at(draft.node.lineno) + draft.indent_unit
    splices, added = _registered_in_place(draft, added)
    if draft.lines[body[0].lineno - 1][: draft.start_of(body[0])[1]].strip():  # `def __init__(self): ...` on one line
        splices.append(Splice(draft.start_of(body[0]), draft.start_of(body[0]), f"\n{indent}"))
    end = (draft.last, len(draft.lines[draft.last - 1]))
    splices.append(Splice(end, end, "".join(f"\n{indent}{line}" for text in added for line in text.split("\n"))))
    return formatted(draft.spliced(splices), draft, options.line_length)


def _registered_in_place(draft: Draft, added: list[str]) -> tuple[list[Splice], list[str]]:
    """Turns `self.name = value` into `register_buffer`, where `added` would register it. Returns the rest of that."""
    splices, targets = [], [ast.unparse(node) for node in ast.walk(draft.node) if _is_stored(node)]
    for statement in draft.node.body:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value) if targets.count(f"self.{name}") == 1:
                if (text := REGISTRATION.format(name=f'"{name}"')) in added and draft.end_of(value) == draft.end_of(
                    statement
                ):
                    added = [other for other in added if other != text]
                    code = draft.text_between(draft.start_of(value), draft.end_of(value))
                    call = f'self.register_buffer("{name}", {code}, persistent=False)'
                    splices.append(Splice(draft.start_of(statement), draft.end_of(statement), call))
    return splices, added


def _is_stored(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def with_imports(module: SourceModule, text: str) -> str:
    """`text` is `module`'s, edited. What the edits need is imported below the imports that open the file."""
    alias = runtime_alias(module)
    wanted = {"torch": "import torch", alias: f"from rewriter import runtime as {alias}"}
    added = [statement for name, statement in wanted.items() if gains_name(module, text, name)]
    if not added:
        return text
    line = module.tree.body[0].end_lineno or 0 if ast.get_docstring(module.tree) is not None else 0
    for node in module.tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            break
        line = node.end_lineno or line if isinstance(node, (ast.Import, ast.ImportFrom)) else line
    lines = text.split("\n")
    while not line and lines[line].startswith("#"):
        line = next(index for index, content in enumerate(lines) if not content.startswith("#"))
    return "\n".join([*lines[:line], *added, *lines[line:]])


def gains_name(module: SourceModule, text: str, name: str) -> bool:
    """Whether the edited `text` uses a module by a name that the file does not import when it runs."""
    before, after = (len(re.findall(rf"(?<![\w.]){name}\.", side)) for side in (module.text, text))
    if after <= before:
        return False
    run = [node for node in module.tree.body if "TYPE_CHECKING" not in ast.unparse(getattr(node, "test", ast.Pass()))]
    imports = [node for node in flat_statements(run) if isinstance(node, (ast.Import, ast.ImportFrom))]
    return not any(name in module.imported_by(node) for node in imports)


def with_absolute_imports(module: SourceModule, text: str) -> str:
    """For a copy that lives outside `module`'s package. An import that leaves the package stays as it is."""
    lines, package = text.split("\n"), module.name.split(".") + ["__init__"] * module.path.endswith("__init__.py")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and 0 < node.level < len(package):
            name = ".".join([*package[: -node.level], *filter(None, [node.module])])
            head, tail = lines[node.lineno - 1][: node.col_offset], lines[node.lineno - 1][node.col_offset :]
            lines[node.lineno - 1] = head + re.sub(r"from\s*\.[.\w]*", f"from {name}", tail, count=1)
    return "\n".join(lines)


def with_notice(text: str) -> str:
    """Licences such as Apache's ask a changed copy to say so, below the header that it keeps."""
    notice = "# Modified by trace-rewriter, so that the model can be traced."
    lines = text.split("\n")
    end = next((index for index, line in enumerate(lines) if line.strip() and not line.startswith("#")), len(lines))
    header = [index for index in range(end) if lines[index].startswith("#")]
    if notice in lines[:end] or not re.search("copyright|licen[cs]e", "\n".join(lines[:end]), re.IGNORECASE):
        return text
    return "\n".join([*lines[: header[-1] + 1], notice, *lines[header[-1] + 1 :]])
