"""Adds an import where isort would put it."""

from __future__ import annotations

import ast
import sys

from rewriter.sources.module import SourceModule

Import = ast.Import | ast.ImportFrom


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
    new, lines, own = ast.parse(statement).body[0], list(module.lines), module.name.partition(".")[0]
    assert isinstance(new, Import)
    imports = opening_imports(module)
    guarded = _guarded_torch(module) if needs_torch else None
    same = next((node for node in imports if _is_same_origin(node, new)), None)
    if guarded is not None:
        at = guarded.end_lineno or guarded.lineno
        lines[at:at] = ["", lines[guarded.lineno - 1][: guarded.col_offset] + statement]
    elif same is not None and not _has_comments(module, same):
        lines[same.lineno - 1 : same.end_lineno] = _merged(module, same, new, line_length)
    else:
        key = _order(new, own)
        before = [node for node in imports if _order(node, own) <= key]
        after = imports[imports.index(before[-1]) + 1 :] if before else imports
        if before and (_order(before[-1], own)[0] == key[0] or not after or _order(after[0], own)[0] != key[0]):
            at = before[-1].end_lineno or 0
            lines[at:at] = [""] * (_order(before[-1], own)[0] != key[0]) + [statement]
        else:
            at = after[0].lineno - 1 if after else _below_header(module)
            lines[at:at] = [statement] + [""] * (not after or _order(after[0], own)[0] != key[0])
    return SourceModule("\n".join(lines), module.path, module.name)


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


def _order(node: Import, own: str) -> tuple[int, int, bool, str]:
    level, top = getattr(node, "level", 0), _origin(node).partition(".")[0]
    is_own = top in (own, "trace_helpers")
    section = 4 if level else 0 if top == "__future__" else 1 if top in sys.stdlib_module_names else 3 if is_own else 2
    return section, -level, isinstance(node, ast.ImportFrom), _origin(node).lower()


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
    if old.lineno == old.end_lineno and len(head + ", ".join(names)) <= line_length:
        return [head + ", ".join(names)]
    return [f"{head}(", *(f"    {name}," for name in names), ")"]


def _below_header(module: SourceModule) -> int:
    """The index of the first line of code."""
    body = module.tree.body[ast.get_docstring(module.tree) is not None :]
    return min([body[0].lineno, *(node.lineno for node in getattr(body[0], "decorator_list", ()))]) - 1
