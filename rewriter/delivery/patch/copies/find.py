"""Finds where else a function lives: through `# Copied from` comments, and through `modular_*.py` files."""

from __future__ import annotations

import ast
import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rewriter.delivery.imports import first_line
from rewriter.delivery.patch.copies.apply import masked
from rewriter.delivery.patch.repository import Repository
from rewriter.errors import UsageError
from rewriter.sources.discovery import modular_source, package_texts
from rewriter.sources.library import package_root
from rewriter.sources.module import SourceFunction, SourceModule

_COPIED = re.compile(r"^\s*#\s*Copied from\s+([\w.]+)")
_COPIED_ANYWHERE = re.compile(r"#\s*Copied from\s+([\w.]+)")


@dataclasses.dataclass(frozen=True)
class Copy:
    """Another definition of the same code."""

    function: SourceFunction
    role: Literal["origin", "modular", "copy"]
    """`modular` is the definition in a modular file, which may leave a part to `super()`."""


class CopyFinder:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._indexed: set[Path] = set()
        self._copies: dict[str, set[str]] = collections.defaultdict(set)
        """By dotted name, the files that say that they copied it."""
        self._generated: dict[str, set[str]] = collections.defaultdict(set)
        """By a module's last name, the generated files whose modular file imports from it."""

    def of(self, function: SourceFunction) -> Iterator[Copy]:
        """Yield the function's direct origins and copies, without comparing their code."""
        self._index(function.module)
        modular = self._in_modular(function)
        if modular is not None:
            yield Copy(modular, "modular")
        if modular is None or _calls_base(modular):
            yield from (Copy(parent, "origin") for parent in self._parents(function))
        if (origin := self._copied_from(function)) is not None:
            yield Copy(origin, "origin")
        name = f"{function.module.name}.{function.qualname}"
        for path in sorted(self._copies[name] | self._copies[name.rpartition(".")[0]]):
            yield from (Copy(f, "copy") for f in self._candidates(path, function) if self._copied_from(f) is function)
        for path in sorted(self._generated[function.module.name.rpartition(".")[2]]):
            candidates = self._candidates(path, function) if _are_models(path, function.module.path) else []
            for copy in (copy for copy in candidates if copy.node.name == function.node.name):
                if ((own := self._in_modular(copy)) is None or _calls_base(own)) and function in self._parents(copy):
                    yield Copy(copy, "copy")

    def _index(self, module: SourceModule) -> None:
        top = package_root(module.path)[0] / module.name.partition(".")[0] if "." in module.name else None
        if top is None or top in self._indexed:
            return
        self._indexed.add(top)
        for path, text in package_texts(top):
            if "Copied from" in text:
                for name in _COPIED_ANYWHERE.findall(text):
                    self._copies[name.rstrip(".")].add(path)
            if "generated from" in text[:2000] and (modular := modular_source(path)) is not None:
                for parent in re.findall(r"^from [\w.]*\.(\w+) import", modular.read_text("utf-8", "replace"), re.M):
                    self._generated[parent].add(path)

    def _candidates(self, path: str, function: SourceFunction) -> list[SourceFunction]:
        """Return the functions of a file that may be a copy. A method keeps its name, and a function need not."""
        try:
            functions = [f for f in self._repository.module(path).functions.values() if not f.is_nested]
        except UsageError:
            return []
        return [f for f in functions if f.node.name == function.node.name or f.owner is None or function.owner is None]

    def _copied_from(self, function: SourceFunction) -> SourceFunction | None:
        """Return the function that a `# Copied from` comment on this one, or on its class, names."""
        above = _comments_above(function.module, function.node)
        names = [match[1].rstrip(".") for line in above if (match := _COPIED.match(line))]
        if not names and function.owner is not None and not any("Ignore copy" in line for line in above):
            lines = _comments_above(function.module, function.owner)
            names = [f"{m[1].rstrip('.')}.{function.node.name}" for line in lines if (m := _COPIED.match(line))]
        for parts in (name.split(".") for name in names):
            for cut in range(max(len(parts) - 2, 1), len(parts)):
                if (file := self._repository.locate(".".join(parts[:cut]), function.module)) is not None:
                    if (found := _named(self._repository.module(file), ".".join(parts[cut:]))) is not None:
                        return found
        return None

    def _modular(self, module: SourceModule) -> SourceModule | None:
        path = modular_source(module.path)
        return None if path is None else self._repository.module(path)

    def _in_modular(self, function: SourceFunction) -> SourceFunction | None:
        modular = self._modular(function.module)
        return None if modular is None else _named(modular, function.qualname)

    def _parents(self, function: SourceFunction) -> list[SourceFunction]:
        """Return the definitions in other models from which the converter may have taken the function."""
        if (modular := self._modular(function.module)) is None:
            return []
        top, dot, method = function.qualname.partition(".")
        declared = modular.definitions.get(top)
        if isinstance(declared, ast.ClassDef):
            origins = [modular.imports.get(ast.unparse(base), "").rpartition(".") for base in declared.bases]
        elif top in modular.imports:
            origins = [modular.imports[top].rpartition(".")]
        else:  # It came along because some inherited code needs it.
            homes = dict.fromkeys(name.rpartition(".")[0] for name in modular.imports.values())
            origins = [(home, ".", "") for home in homes]
        classes: dict[tuple[SourceModule, str], float] = {}
        for home, _, name in origins:
            is_alike = home.rpartition(".")[2].partition("_")[0] == Path(function.module.path).stem.partition("_")[0]
            file = self._repository.locate(home, modular) if is_alike else None
            if file is not None and _are_models(file, function.module.path):
                parent = self._repository.module(file)
                if name:
                    classes[parent, name] = 1.0
                else:
                    renamed = [other for other in parent.definitions if _may_be_renamed(other, parent, top)]
                    classes |= {(parent, other): _likeness(parent, other, function.module, top) for other in renamed}
        best = [pair for pair, likeness in classes.items() if likeness == max(classes.values())]
        return [f for parent, name in best if (f := _named(parent, name + dot + method)) is not None]


def model_name(module: SourceModule) -> str:
    """Return `llama` for `modeling_llama.py`."""
    return Path(module.path).stem.partition("_")[2] or Path(module.path).stem


def _are_models(first: str | Path, second: str | Path) -> bool:
    """Return whether two files lie in folders side by side. An import from further up stays an import."""
    return Path(first).parent.parent == Path(second).parent.parent


def _may_be_renamed(name: str, home: SourceModule, other: str) -> bool:
    """Return whether `other` can be `name` with another model's prefix."""
    prefix = model_name(home).replace("_", "")
    return name == other or (name.lower().startswith(prefix) and other.endswith(name[len(prefix) :]))


def _likeness(first: SourceModule, name: str, second: SourceModule, other: str) -> float:
    """Return the share of their lines that two top-level definitions have in common."""
    models, sides = {model_name(first), model_name(second)}, []
    for module, node in ((first, first.definitions[name]), (second, second.definitions[other])):
        sides.append({masked(line, models) for line in module.lines[node.lineno - 1 : node.end_lineno]})  # type: ignore[attr-defined]
    return len(sides[0] & sides[1]) / len(sides[0] | sides[1])


def _named(module: SourceModule, qualname: str) -> SourceFunction | None:
    return next((function for function in module.functions.values() if function.qualname == qualname), None)


def _calls_base(function: SourceFunction) -> bool:
    return f"super().{function.node.name}(" in ast.unparse(function.node)


def _comments_above(module: SourceModule, node: ast.FunctionDef | ast.ClassDef) -> list[str]:
    """Return the lines of the comments above a definition, and of its decorators."""
    start = first_line(node) - 1
    while start and module.lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return module.lines[start : node.lineno - 1]
