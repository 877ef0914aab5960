"""Writes and edits import statements, in the order of isort.

libcst's `AddImportsVisitor` appends to the block, which fails a repository's lint, and sorting the block would move
lines that a patch has no reason to touch.
"""

from __future__ import annotations

import ast
import collections
import itertools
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


def import_from(home: str, names: str, user: SourceModule) -> str:
    """The statement, relative if `user` imports the rest of its package that way."""
    if not any(isinstance(node, ast.ImportFrom) and node.level for node in user.statements) or "." not in user.name:
        return f"from {home} import {names}" if home else f"import {names}"
    package, parts = (user.name.split(".") + ["__init__"] * user.path.endswith("__init__.py"))[:-1], home.split(".")
    shared = next((i for i, (a, b) in enumerate(zip(package, parts, strict=False)) if a != b), None)
    shared = min(len(package), len(parts)) if shared is None else shared
    return f"from {'.' * (len(package) - shared + 1)}{'.'.join(parts[shared:])} import {names}"


def with_import(module: SourceModule, statement: str, line_length: int, needs_torch: bool = False) -> SourceModule:
    """With `needs_torch`, it goes wherever torch is imported, which may be under a test of whether torch is there."""
    new, lines = ast.parse(statement).body[0], list(module.lines)
    assert isinstance(new, Import)
    guarded = _guarded_torch(module) if needs_torch else None
    same = next((node for node in opening_imports(module) if _is_same_origin(node, new)), None)
    if guarded is not None:
        at = guarded.end_lineno or guarded.lineno
        lines[at:at] = ["", lines[guarded.lineno - 1][: guarded.col_offset] + statement]
    elif same is not None and not _has_comments(module, same):
        lines[same.lineno - 1 : same.end_lineno] = _merged(module, same, new, line_length)
    else:
        at, added = _sorted_in(module, new, statement)
        lines[at:at] = added
    return SourceModule("\n".join(lines), module.path, module.name)


def _sorted_in(module: SourceModule, new: Import, statement: str) -> tuple[int, list[str]]:
    """Return the index of the line at which `new` belongs, and the lines to insert there."""
    own, imports = module.name.partition(".")[0], opening_imports(module)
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
    """The first run of imports at the top level."""
    found: list[Import] = []
    for node in module.tree.body:
        if isinstance(node, Import):
            found.append(node)
        elif found or isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            break
    return found


def _guarded_torch(module: SourceModule) -> ast.stmt | None:
    """The last import of the `if` or `try` block that imports torch, where no statement at the top level does."""
    if any(_imports_torch(node) for node in module.tree.body):
        return None
    for block in (node for node in module.tree.body if isinstance(node, (ast.If, ast.Try))):
        if any(map(_imports_torch, block.body)) and "TYPE_CHECKING" not in ast.unparse(getattr(block, "test", block)):
            return [node for node in block.body if isinstance(node, Import)][-1]
    return None


def _imports_torch(node: ast.stmt) -> bool:
    return isinstance(node, Import) and _origin(node).partition(".")[0] == "torch" and not getattr(node, "level", 0)


def _origin(node: Import) -> str:
    return node.module or "" if isinstance(node, ast.ImportFrom) else node.names[0].name


class _Order(NamedTuple):
    section: int
    """The future, the standard library, other libraries, the module's own package, and relative imports."""
    nearness: int
    is_from: bool
    origin: str


def _order(node: Import, own: str) -> _Order:
    level = node.level if isinstance(node, ast.ImportFrom) else 0
    package = _origin(node).partition(".")[0]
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
    def rank(name: str) -> tuple[int, str]:
        return 0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2, name.lower()

    names = [alias.name for alias in old.names]
    for name in (alias.name for alias in new.names):
        names.insert(sum(rank(other) < rank(name) for other in names), name)
    head = module.lines[old.lineno - 1].partition(" import")[0] + " import "
    return _wrapped(head, names, line_length if old.lineno == old.end_lineno else 0)


def _below_header(module: SourceModule) -> int:
    """The index of the first line of code."""
    body = module.tree.body[ast.get_docstring(module.tree) is not None :]
    return min([body[0].lineno, *(node.lineno for node in getattr(body[0], "decorator_list", ()))]) - 1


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
