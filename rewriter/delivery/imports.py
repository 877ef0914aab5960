"""Writes and edits import statements, in the order of isort.

libcst's `AddImportsVisitor` appends to the block, which fails a repository's lint, and sorting the block would move
lines that a patch has no reason to touch.
"""

from __future__ import annotations

import ast
import collections
import itertools
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from rewriter.engine.run import runtime_alias
from rewriter.sources.module import CARRIED_MODULE, SourceModule, flat_statements

Import = ast.Import | ast.ImportFrom


def import_lines(entries: Iterable[tuple[str, str]], line_length: int = sys.maxsize) -> list[str]:
    """Return sorted statements. An entry is the module after `from`, or `""`, and what follows `import`."""
    names = collections.defaultdict(list)
    for origin, name in sorted(set(entries)):
        names[origin].append(name)
    lines = [f"import {name}" for name in names.pop("", [])]
    lines += ["\n".join(_wrapped(f"from {origin} import ", found, line_length)) for origin, found in names.items()]
    return sorted(lines, key=_section_of)


def import_groups(lines: Iterable[str]) -> list[str]:
    """Join sorted statements into one block for each of isort's sections."""
    return ["\n".join(group) for _, group in itertools.groupby(lines, key=_section_of)]


def _section_of(statement: str) -> int:
    return _order(ast.parse(statement).body[0], "").section  # type: ignore[arg-type]


def _wrapped(head: str, names: list[str], line_length: int) -> list[str]:
    if len(head + ", ".join(names)) <= line_length:
        return [head + ", ".join(names)]
    return [f"{head}(", *(f"    {name}," for name in names), ")"]


def _package_of(module: SourceModule) -> list[str]:
    parts = module.name.split(".")
    return parts if module.path.endswith("__init__.py") else parts[:-1]


def import_from(home: str, names: str, user: SourceModule) -> str:
    """Return the statement that imports `names`. It is relative if `user` imports the rest of its package that way."""
    if not any(isinstance(node, ast.ImportFrom) and node.level for node in user.statements) or "." not in user.name:
        return f"from {home} import {names}" if home else f"import {names}"
    package, parts = _package_of(user), home.split(".")
    shared = len(os.path.commonprefix([package, parts]))
    return f"from {'.' * (len(package) - shared + 1)}{'.'.join(parts[shared:])} import {names}"


def with_import(module: SourceModule, statement: str, line_length: int, needs_torch: bool = False) -> SourceModule:
    """Sort an import in. With `needs_torch` it goes where torch is imported, which may be under `if` or `try`."""
    new, lines = ast.parse(statement).body[0], list(module.lines)
    assert isinstance(new, Import)
    guarded = _guarded_torch(module) if needs_torch else None
    imports = opening_imports(module)
    if needs_torch or _imports_torch(new):  # Code above torch's first import may set up its environment.
        imports = next((run for run in _import_runs(module) if any(map(_imports_torch, run))), imports)
    same = next((node for node in imports if _is_same_origin(node, new)), None)
    if guarded is not None:
        at = guarded.end_lineno or guarded.lineno
        lines[at:at] = ["", lines[guarded.lineno - 1][: guarded.col_offset] + statement]
    elif same is not None and not _has_comments(module, same):
        lines[same.lineno - 1 : same.end_lineno] = _merged(module, same, new, line_length)
    else:
        at, added = _sorted_in(module, imports, new, statement)
        lines[at:at] = added
    return SourceModule("\n".join(lines), module.path, module.name)


def _sorted_in(module: SourceModule, imports: list[Import], new: Import, statement: str) -> tuple[int, list[str]]:
    """Return the index of the line at which `new` belongs among `imports`, and the lines to insert there."""
    own = module.name.partition(".")[0]
    key = _order(new, own)
    before = [node for node in imports if _order(node, own) <= key]
    after = imports[imports.index(before[-1]) + 1 :] if before else imports
    if before and _order(before[-1], own).section == key.section:
        return before[-1].end_lineno or 0, [statement]
    if after and _order(after[0], own).section == key.section:
        return after[0].lineno - 1, [statement]
    if before:
        return before[-1].end_lineno or 0, ["", statement]
    return after[0].lineno - 1 if after else _below_header(module), [statement, ""]


def opening_imports(module: SourceModule) -> list[Import]:
    """Return the first run of imports at the top level."""
    return next(iter(_import_runs(module)), [])


def _import_runs(module: SourceModule) -> list[list[Import]]:
    groups = itertools.groupby(_preamble(module), key=lambda node: isinstance(node, Import))
    return [list(run) for are_imports, run in groups if are_imports]  # type: ignore[arg-type]


def _preamble(module: SourceModule) -> Iterable[ast.stmt]:
    """Return the statements above the first function or class."""
    return itertools.takewhile(lambda node: not isinstance(node, (ast.FunctionDef, ast.ClassDef)), module.tree.body)


def _guarded_torch(module: SourceModule) -> ast.stmt | None:
    """Return the last import of the `if` or `try` block that imports torch, unless the top level imports it."""
    if any(_imports_torch(node) for node in module.tree.body):
        return None
    for block in (node for node in module.tree.body if isinstance(node, (ast.If, ast.Try))):
        head = block.test if isinstance(block, ast.If) else block
        if any(map(_imports_torch, block.body)) and "TYPE_CHECKING" not in ast.unparse(head):
            return [node for node in block.body if isinstance(node, Import)][-1]
    return None


def _imports_torch(node: ast.stmt) -> bool:
    return isinstance(node, Import) and _origin(node).partition(".")[0] == "torch" and not import_level(node)


def import_level(node: Import) -> int:
    return node.level if isinstance(node, ast.ImportFrom) else 0


def _origin(node: Import) -> str:
    return node.module or "" if isinstance(node, ast.ImportFrom) else node.names[0].name


class _Order(NamedTuple):
    section: int
    """The future, the standard library, other libraries, the module's own package, and relative imports."""
    nearness: int
    is_from: bool
    origin: str


def _order(node: Import, own: str) -> _Order:
    level, package = import_level(node), _origin(node).partition(".")[0]
    if level:
        section = 4
    elif package == "__future__":
        section = 0
    elif package in sys.stdlib_module_names:
        section = 1
    else:
        section = 3 if package in (own, CARRIED_MODULE) else 2
    return _Order(section, -level, isinstance(node, ast.ImportFrom), _origin(node).lower())


def _is_same_origin(old: Import, new: Import) -> bool:
    if not isinstance(old, ast.ImportFrom) or not isinstance(new, ast.ImportFrom):
        return False
    is_plain = not any(alias.asname or alias.name == "*" for alias in (*old.names, *new.names))
    return is_plain and (old.level, old.module) == (new.level, new.module)


def _has_comments(module: SourceModule, node: Import) -> bool:
    return any("#" in line or ";" in line for line in module.lines[node.lineno - 1 : node.end_lineno])


def _merged(module: SourceModule, old: Import, new: Import, line_length: int) -> list[str]:
    def rank(name: str) -> tuple[bool, bool, str]:  # Constants, then classes, then the rest
        is_constant = name.isupper() and len(name) > 1
        return not is_constant, not (is_constant or name[0].isupper()), name.lower()

    names = [alias.name for alias in old.names]
    for name in (alias.name for alias in new.names):
        names.insert(sum(rank(other) < rank(name) for other in names), name)
    head = module.lines[old.lineno - 1].partition(" import")[0] + " import "
    return _wrapped(head, names, line_length if old.lineno == old.end_lineno else 0)


def _below_header(module: SourceModule) -> int:
    """Return the index of the first line of code."""
    return first_line(module.tree.body[0 if ast.get_docstring(module.tree) is None else 1]) - 1


def first_line(statement: ast.stmt) -> int:
    """Return the line on which a statement starts, which is that of its first decorator if it has one."""
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)) and statement.decorator_list:
        return statement.decorator_list[0].lineno
    return statement.lineno


def gains_name(module: SourceModule, text: str, name: str) -> bool:
    """Return whether the edited `text` uses a module by a name that the file does not import when it runs."""
    before, after = (len(re.findall(rf"(?<![\w.]){name}\.", side)) for side in (module.text, text))
    if after <= before:
        return False
    run = flat_statements([node for node in module.tree.body if not _is_for_type_checks(node)])
    return not any(isinstance(node, Import) and name in module.imported_by(node) for node in run)


def _is_for_type_checks(node: ast.stmt) -> bool:
    return isinstance(node, (ast.If, ast.While)) and "TYPE_CHECKING" in ast.unparse(node.test)


def with_absolute_imports(module: SourceModule, text: str) -> str:
    """Make relative imports absolute, for a copy outside the package. One that leaves the package stays."""
    lines, package = text.split("\n"), _package_of(module)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(package):
            name = ".".join([*package[: len(package) - node.level + 1], *filter(None, [node.module])])
            head, tail = lines[node.lineno - 1][: node.col_offset], lines[node.lineno - 1][node.col_offset :]
            lines[node.lineno - 1] = head + re.sub(r"from\s*\.[.\w]*", f"from {name}", tail, count=1)
    return "\n".join(lines)


def with_needed_imports(module: SourceModule, text: str) -> str:
    """Import what the edited `text` needs, below all imports that open the file: one may have to run before torch."""
    alias = runtime_alias(module)
    wanted = {"torch": "import torch", alias: f"from rewriter import runtime as {alias}"}
    added = [statement for name, statement in wanted.items() if gains_name(module, text, name)]
    if not added:
        return text
    lines, above = text.split("\n"), [node for node in _preamble(module) if isinstance(node, Import)]
    if above or ast.get_docstring(module.tree) is not None:
        at = (above[-1] if above else module.tree.body[0]).end_lineno
    else:
        at = next(index for index, line in enumerate(lines) if not line.startswith("#"))
    return "\n".join([*lines[:at], *added, *lines[at:]])
