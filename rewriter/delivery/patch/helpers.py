"""Gives a patch the runtime helpers that it calls: inside the one file that needs them, or as a module."""

from __future__ import annotations

import ast
import collections
import dataclasses
import os
import re
from pathlib import Path

from rewriter.analysis import contracts
from rewriter.analysis.syntax import is_name, name_of
from rewriter.delivery.bundling import Bundle, bundle, extend
from rewriter.delivery.imports import first_line, gains_name, import_from, opening_imports, with_import
from rewriter.delivery.module_text import identifiers_in
from rewriter.delivery.patch.repository import Repository
from rewriter.delivery.patch.style import as_new_code, rewrapped
from rewriter.engine.run import runtime_alias
from rewriter.errors import UsageError
from rewriter.runtime.names import is_emulated
from rewriter.sources.library import package_root, read_module
from rewriter.sources.module import CARRIED_END, CARRIED_MODULE, CARRIED_START, SourceModule, definitions_in

MAX_INLINE_LINES = 80


@dataclasses.dataclass(frozen=True)
class Helpers:
    """The helpers that a patch writes to one file."""

    path: str
    lines: int
    has_emulator: bool


def _uses(module: SourceModule, alias: str) -> list[ast.Attribute]:
    return [node for node in ast.walk(module.tree) if isinstance(node, ast.Attribute) and is_name(node.value, alias)]


def _newly_used(old: SourceModule, new: SourceModule) -> set[str]:
    """List the helpers that the edits call. The calls of an earlier patch have theirs already."""
    if not re.search(rf"\b{runtime_alias(old)}\.", new.text):
        return set()
    before, after = (collections.Counter(use.attr for use in _uses(side, runtime_alias(old))) for side in (old, new))
    return set(after - before)


def with_helpers(
    edited: dict[SourceModule, SourceModule], repository: Repository, line_length: int
) -> tuple[dict[str, str], list[Helpers]]:
    """Return the final text of each file, and the helpers in them. `edited` maps each module to its new form."""
    written = []
    edited = {old: _with_own_imports(old, new, repository, line_length) for old, new in edited.items()}
    texts = {old.path: new.text for old, new in edited.items()}
    groups: dict[Path, dict[SourceModule, set[str]]] = collections.defaultdict(dict)
    for old, new in edited.items():
        if (names := _newly_used(old, new)) and "rewriter.runtime" not in old.imports.values():
            root, name = package_root(old.path)
            folder = root / name.partition(".")[0] if "." in name or old.path.endswith("__init__.py") else root
            groups[folder if folder.is_relative_to(repository.root) else repository.root][old] = names
    for folder, users in groups.items():
        file, first = folder / f"{CARRIED_MODULE}.py", next(iter(users))
        used = set().union(*users.values())
        helpers = _bundled(used, file)
        has_emulator = any(map(is_emulated, used))
        stands_alone = "." not in first.name and not has_emulator
        is_short = helpers.definitions.count("\n") <= MAX_INLINE_LINES or stands_alone
        if len(users) == 1 and is_short and not file.exists():
            if (text := _inlined(first, edited[first], helpers, line_length)) is not None:
                texts[first.path] = text
                section = text[text.index(CARRIED_START) : text.index(CARRIED_END)]
                written.append(Helpers(first.path, section.count("\n") + 1, has_emulator))
                continue
        texts[str(file)] = as_new_code(helpers.text, line_length)
        written.append(Helpers(str(file), texts[str(file)].count("\n"), has_emulator))
        for old in (old for old in users if runtime_alias(old) not in old.imports):
            home = package_root(file)[1].rpartition(".")[0]
            statement = import_from(home, f"{CARRIED_MODULE} as {runtime_alias(old)}", old)
            texts[old.path] = with_import(edited[old], statement, line_length, needs_torch=True).text
    return texts, written


def _with_own_imports(old: SourceModule, new: SourceModule, repository: Repository, line_length: int) -> SourceModule:
    if "torch.compiler.is_compiling" in new.text and repository.offers(contracts.UPSTREAM_GUARD, old):
        new = _with_own_guard(old, new)
    for name in contracts.UPSTREAM_HELPERS:
        before, after = (len(re.findall(rf"(?<![\w.]){name}\(", module.text)) for module in (old, new))
        if after > before and name not in old.imports:
            # One more name may spread an import over many lines.
            forms = [with_import(new, import_from(h, name, old), line_length) for h in repository.homes_of(name, old)]
            new = min(forms, key=lambda form: len(form.lines), default=new)
    if gains_name(old, new.text, "torch"):
        new = with_import(new, "import torch", line_length)
    return new


def _with_own_guard(old: SourceModule, new: SourceModule) -> SourceModule:
    """Write `torch.compiler.is_compiling` in the new lines as the repository does."""
    known = set(old.lines)
    calls = (node for node in ast.walk(new.tree) if isinstance(node, ast.Attribute) and node.attr == "is_compiling")
    guards = [node for node in calls if ast.get_source_segment(new.text, node) == "torch.compiler.is_compiling"]
    added = [node for node in guards if new.lines[node.lineno - 1] not in known]
    return _renamed(new, dict.fromkeys(added, contracts.UPSTREAM_GUARD))


def _renamed(module: SourceModule, names: dict[ast.Attribute, str]) -> SourceModule:
    """Put a name in place of each attribute."""
    lines = [line.encode() for line in module.lines]
    for node in sorted(names, key=lambda node: -node.col_offset):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + names[node].encode() + line[node.end_col_offset :]
    return SourceModule(b"\n".join(lines).decode(), module.path, module.name) if names else module


def _bundled(names: set[str], file: Path) -> Bundle:
    """Bundle the helpers for `file`. The module of an earlier patch keeps all that it offers."""
    if not os.path.lexists(file):
        return bundle(names)
    earlier = read_module(str(file))
    if not earlier.is_runtime_copy:
        raise UsageError(f"{file}: the patch needs this name for its helpers")
    return extend(earlier, names)


def _inlined(old: SourceModule, new: SourceModule, helpers: Bundle, line_length: int) -> str | None:
    """Return the file's text with the helpers in it, or `None` if their names or its imports do not allow that."""
    imports, alias = opening_imports(old), runtime_alias(old)
    taken = identifiers_in(old) | {*old.imports}
    clashes = helpers.names & taken
    is_member = any(re.search(rf"def {name}\(self|\b{name}=", helpers.definitions) for name in clashes)
    has_torch = any("torch" in old.imported_by(node) for node in imports)
    can_rename = not is_member and taken.isdisjoint(f"_{name}" for name in clashes)
    if not (has_torch and can_rename) or CARRIED_START in old.text or _has_forward_reference(helpers):
        return None
    definitions = helpers.definitions
    for name in clashes:
        definitions = re.sub(rf"(?<![\w.]){name}\b", f"_{name}", definitions)
    for node in (ast.parse(line).body[0] for line in helpers.imports[1:]):
        assert isinstance(node, (ast.Import, ast.ImportFrom))
        if any(name in old.definitions for name in old.imported_by(node)):
            return None
        node.names = [name for name in node.names if (name.asname or name.name) not in old.imports]
        new = with_import(new, ast.unparse(node), line_length) if node.names else new
    lines = _unqualified(old, new, alias, clashes, line_length)
    first = next(node for node in new.tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef)))
    at = first_line(first) - 1
    while at and lines[at - 1].startswith("#"):
        at -= 1
    section = as_new_code(f"{CARRIED_START}\n{definitions}\n\n{CARRIED_END}\n", line_length).split("\n")
    return "\n".join([*lines[:at], *section, "", *lines[at:]])


def _has_forward_reference(helpers: Bundle) -> bool:
    """Return whether an annotation names a later definition. The import for that would change the file's meaning."""
    later = set(helpers.names)
    for statement in ast.parse(helpers.definitions).body:
        hints = [getattr(node, key, None) for node in ast.walk(statement) for key in ("annotation", "returns")]
        if any(name_of(node) in later for hint in filter(None, hints) for node in ast.walk(hint)):
            return True
        later -= definitions_in([statement]).keys()
    return False


def _unqualified(old: SourceModule, new: SourceModule, alias: str, clashes: frozenset[str], width: int) -> list[str]:
    """Return the lines of `new`, with `rt.name` as `name`."""
    names = {node: f"_{node.attr}" if node.attr in clashes else node.attr for node in _uses(new, alias)}
    return rewrapped(old, _renamed(new, names), width)
