"""Finds where else a function lives: through `# Copied from` comments, and through `modular_*.py` files."""

from __future__ import annotations

import ast
import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rewriter.delivery.patch.copies.apply import masked
from rewriter.delivery.patch.repository import Repository
from rewriter.errors import UsageError
from rewriter.sources.discovery import modular_source, package_texts
from rewriter.sources.library import package_root
from rewriter.sources.module import SourceFunction, SourceModule

_COPIED = re.compile(r"^\s*#\s*Copied from\s+([\w.]+)")
_COPIED_ANYWHERE = re.compile(r"#\s*Copied from\s+([\w.]+)")


@dataclasses.dataclass(frozen=True)
class Relative:
    function: SourceFunction
    role: Literal["origin", "recipe", "copy"]
    """A recipe is the function as a modular file spells it. It may leave a part to `super()`."""


class Relatives:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._indexed: set[Path] = set()
        self._copies: dict[str, set[str]] = collections.defaultdict(set)
        """By dotted name, the files that say that they copied it."""
        self._heirs: dict[str, set[str]] = collections.defaultdict(set)
        """By a module's last name, the generated files whose modular file imports from it."""

    def of(self, function: SourceFunction) -> Iterator[Relative]:
        """Candidates, one step away. Whether their code is the same is not looked at."""
        self._index(function.module)
        recipe = self._recipe(function)
        if recipe is not None:
            yield Relative(recipe, "recipe")
        if recipe is None or _calls_base(recipe):
            yield from (Relative(parent, "origin") for parent in self._parents(function))
        if (origin := self._copied_from(function)) is not None:
            yield Relative(origin, "origin")
        name = f"{function.module.name}.{function.qualname}"
        for path in sorted(self._copies[name] | self._copies[name.rpartition(".")[0]]):
            yield from (
                Relative(f, "copy") for f in self._namesakes(path, function) if self._copied_from(f) is function
            )
        for path in sorted(self._heirs[function.module.name.rpartition(".")[2]]):
            namesakes = self._namesakes(path, function) if _are_models(path, function.module.path) else []
            for heir in (heir for heir in namesakes if heir.node.name == function.node.name):
                if ((own := self._recipe(heir)) is None or _calls_base(own)) and function in self._parents(heir):
                    yield Relative(heir, "copy")

    def _index(self, module: SourceModule) -> None:
        top = package_root(module.path)[0] / module.name.partition(".")[0] if "." in module.name else None
        if top is None or top in self._indexed:
            return
        self._indexed.add(top)
        for path, text in package_texts(top):
            for name in _COPIED_ANYWHERE.findall(text) if "Copied from" in text else ():
                self._copies[name.rstrip(".")].add(path)
            if "generated from" in text[:2000] and (recipe := modular_source(path)) is not None:
                for parent in re.findall(r"^from [\w.]*\.(\w+) import", recipe.read_text("utf-8", "replace"), re.M):
                    self._heirs[parent].add(path)

    def _namesakes(self, path: str, function: SourceFunction) -> list[SourceFunction]:
        """Methods keep their names in a copy. A plain function may be renamed."""
        try:
            functions = [f for f in self._repository.module(path).functions.values() if not f.is_nested]
        except UsageError:
            return []
        return [f for f in functions if f.node.name == function.node.name or f.owner is None or function.owner is None]

    def _copied_from(self, function: SourceFunction) -> SourceFunction | None:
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

    def _recipe(self, function: SourceFunction) -> SourceFunction | None:
        modular = self._modular(function.module)
        return None if modular is None else _named(modular, function.qualname)

    def _parents(self, function: SourceFunction) -> list[SourceFunction]:
        """The definitions in other models from which the converter may have taken the function."""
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
                kin = [] if name else [other for other in parent.definitions if _are_kin(other, parent, top)]
                classes |= {(parent, name): 1.0} if name else {}
                classes |= {(parent, other): _likeness(parent, other, function.module, top) for other in kin}
        best = [pair for pair, likeness in classes.items() if likeness == max(classes.values())]
        return [f for parent, name in best if (f := _named(parent, name + dot + method)) is not None]


def model_name(module: SourceModule) -> str:
    """`llama`, for `modeling_llama.py`."""
    return Path(module.path).stem.partition("_")[2] or Path(module.path).stem


def _are_models(first: str | Path, second: str | Path) -> bool:
    """Models lie in folders side by side. What a modular file imports from further up stays an import."""
    return Path(first).parent.parent == Path(second).parent.parent


def _are_kin(name: str, home: SourceModule, other: str) -> bool:
    """Whether `other` can be `name` with another model's prefix."""
    prefix = model_name(home).replace("_", "")
    return name == other or (name.lower().startswith(prefix) and other.endswith(name[len(prefix) :]))


def _likeness(first: SourceModule, name: str, second: SourceModule, other: str) -> float:
    """The share of their lines that two top-level definitions have in common."""
    models, sides = {model_name(first), model_name(second)}, []
    for module, node in ((first, first.definitions[name]), (second, second.definitions[other])):
        sides.append({masked(line, models) for line in module.lines[node.lineno - 1 : node.end_lineno]})  # type: ignore[attr-defined]
    return len(sides[0] & sides[1]) / len(sides[0] | sides[1])


def _named(module: SourceModule, qualname: str) -> SourceFunction | None:
    return next((function for function in module.functions.values() if function.qualname == qualname), None)


def _calls_base(function: SourceFunction) -> bool:
    return f"super().{function.node.name}(" in ast.unparse(function.node)


def _comments_above(module: SourceModule, node: ast.FunctionDef | ast.ClassDef) -> list[str]:
    """Those among its decorators too."""
    start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) - 1
    while start and module.lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return module.lines[start : node.lineno - 1]
