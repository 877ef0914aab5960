"""Writes one file of a package: the carried functions of a stock module, and subclasses with its carried methods."""

from __future__ import annotations

import ast
import collections
import itertools
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from rewriter.analysis.live_resolver import wrapped_chain
from rewriter.delivery.imports import Import, import_groups, import_lines
from rewriter.delivery.module_text import CHANGE_NOTICE
from rewriter.delivery.package.contents import ClassExcerpt, Contents, Excerpt, definitions_of, function_in
from rewriter.delivery.package.copying import REMOTE, WIDTH, Copier
from rewriter.sources.module import SourceModule

RUNTIME, SUPPORT, CACHES = "trace_runtime", "trace_support", "trace_caches"


class Overlay(NamedTuple):
    text: str
    helpers: set[str]
    """The names that it uses of the runtime."""
    support: set[str]
    """The names that it uses of the supporting module."""


def write_overlay(excerpt: Excerpt, contents: Contents, stems: Mapping[str, str]) -> Overlay:
    """Generate the package's file for one stock module. `stems` names the file of each such module."""
    copier = Copier(excerpt, contents)
    blocks = {node.lineno: _function(copier, node) for node in excerpt.functions}
    blocks |= {found.node.lineno: _class(copier, cls, found) for cls, found in excerpt.classes.items()}
    body = ["\n".join(blocks[line]) for line in sorted(blocks)]
    if excerpt.targets:
        redirect, stock = copier.support("redirect"), copier.free("stock")
        body.append("\n".join(f"{redirect}({stock}.{name}, {name})" for name in sorted(excerpt.targets)))
    uses_stock = any(f"{copier.free('stock')}." in block for block in body)
    name = public_name(excerpt.source.name)
    docstring = f'"""What differs from `{name}`. All else is used as it is there."""'
    head = "\n".join([*licence_header(excerpt.source), docstring])
    text = "\n\n\n".join(["\n\n".join([head, *_imports(copier, stems, uses_stock)]), *body]) + "\n"
    return Overlay(text, copier.helpers, copier.from_support)


def public_name(module: str) -> str:
    """Return the name of a module, without the cache folder that transformers imports a checkpoint's code from."""
    return module.rpartition(".")[2] if module.startswith(REMOTE) else module


def licence_header(source: SourceModule) -> list[str]:
    """Return the comments that open a file, and the notice of change that licences such as Apache's ask for."""
    opening = itertools.takewhile(lambda line: line.startswith("#") or not line.strip(), source.lines)
    # The copy is UTF-8, whatever the original was, and no tool generates it from a modular file.
    lines = [line for line in opening if line.strip() and "coding" not in line[:12] and "-*-" not in line]
    start = next((index for index, line in enumerate(lines) if "copyright" in line.lower()), 0)
    is_banner = any("automatically generated" in line for line in lines[:start])
    docstring = ast.get_docstring(source.tree) or ""
    quoted = [f"# {line}".rstrip() for line in docstring.split("\n")] if "copyright" in docstring.lower() else []
    return [*lines[start if is_banner else 0 :], *quoted, CHANGE_NOTICE]


def _function(copier: Copier, node: ast.FunctionDef) -> list[str]:
    lines = copier.definition(node)
    return ["if True:  # As it is defined on this machine", *lines] if node.col_offset else lines


def _class(copier: Copier, cls: type, found: ClassExcerpt) -> list[str]:
    node = found.node
    bases = [f"{copier.free('stock')}.{node.name}"]
    # An overridden base lands just before its stock class in the resolution order, so `super()` passes through it.
    for base in copier.contents.overlays_of(cls)[1:]:
        home = copier.contents.excerpts[base.__module__]
        bases.append(base.__name__ if home is copier.excerpt else copier.free(f"Rewritten{base.__name__}"))
        copier.from_package[bases[-1]] = (home, base.__name__)
    methods = [copier.definition(method, node) for method in definitions_of(node, found.members)]
    indent = copier.source.lines[node.body[0].lineno - 1][: node.body[0].col_offset] if methods else "    "
    if found.setup:
        statements = textwrap.indent("\n".join(found.setup), indent * 2).split("\n")
        methods.insert(0, copier.relinked([f"{indent}def finish_init(self):", *statements], tidy=["def _(): pass"]))
    decorators = [f"@{copier.support('replaces')}"] if found.is_built else []
    decorators += _wrapping_decorators(copier, cls, found)
    body = [line for method in methods for line in ("", *method)][1:] or [f"{indent}pass"]
    return [*decorators, f"class {node.name}({', '.join(bases)}):", *body]


def _wrapping_decorators(copier: Copier, cls: type, found: ClassExcerpt) -> Iterator[str]:
    """Yield the class's decorators that wrap an overridden method. The work of the others is inherited."""
    layers = [layer for name in found.members for layer in wrapped_chain(function_in(vars(cls).get(name)))]
    for decorator in found.node.decorator_list:
        prefix = f"{getattr(copier.excerpt.value_of(decorator), '__qualname__', '')}.<locals>."
        if any(layer.__code__.co_qualname.startswith(prefix) for layer in layers):
            yield from copier.relinked([f"@{ast.unparse(decorator)}", "def _(): pass"])[:-1]


def _imports(copier: Copier, stems: Mapping[str, str], uses_stock: bool) -> list[str]:
    """Return the imports in groups: the future, the standard library, other libraries, and the package itself."""
    source, wanted = copier.source, set(copier.from_stock)
    names: dict[str, set[str]] = collections.defaultdict(set)
    for node in (node for node in source.tree.body if isinstance(node, Import)):
        for alias in node.names:
            bound = alias.asname or alias.name.partition(".")[0]
            if bound in source.definitions or not (bound in copier.from_stock or source.imports[bound][:2] == "__"):
                continue
            wanted.discard(bound)
            names[copier.origin_of(node) if isinstance(node, ast.ImportFrom) else ""].add(ast.unparse(alias))
    own = f".{public_name(source.name)}" if source.name.startswith(REMOTE) else source.name
    for name in wanted:
        value = vars(copier.excerpt.module).get(name, torch)
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "torch":
            names[""].add(_aliased(value.__name__, name))
        else:
            names[own].add(name)
    parent, dot, last = own.rpartition(".")
    if uses_stock and dot:
        names[parent or "."].add(f"{last} as {copier.free('stock')}")
    elif uses_stock:
        names[""].add(f"{own} as {copier.free('stock')}")
    for bound, (home, name) in copier.from_package.items():
        if home is not copier.excerpt:
            names[f".{stems[home.source.name]}"].add(_aliased(name, bound))
    names[f".{SUPPORT}"] = {_aliased(name, copier.free(name)) for name in copier.from_support}
    names[f".{RUNTIME}"] = {_aliased("rt", copier.runtime)} if copier.helpers else set()
    return import_groups(import_lines([(origin, name) for origin in names for name in names[origin]], WIDTH))


def _aliased(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"
