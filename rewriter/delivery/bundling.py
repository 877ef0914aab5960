"""The runtime as one flat module, for code that must work where the rewriter is not installed."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rewriter.delivery.imports import import_groups, import_lines
from rewriter.runtime.aliases import ALIASES
from rewriter.runtime.names import is_emulated
from rewriter.sources.module import SourceModule, flat_statements

_PACKAGE = "rewriter.runtime"
_OWN = "rewriter."
_FOLDER = Path(__file__).parent.parent / "runtime"
_DOCSTRING = '"""Helpers that rewritten code calls, from trace-rewriter. In eager mode each one is plain Python."""'
_FUTURE = ("__future__", "annotations")


@dataclasses.dataclass(frozen=True)
class Bundle:
    imports: list[str]
    """One line each. The first is `from __future__ import annotations`."""
    definitions: str
    names: frozenset[str]
    """The top-level names that `definitions` binds."""
    docstring: str = _DOCSTRING

    @property
    def text(self) -> str:
        """Return the text of a whole module."""
        head = "\n\n".join([self.docstring, *import_groups(self.imports)])
        return f"{head}\n\n\n{self.definitions}" if self.definitions else f"{head}\n"


@dataclasses.dataclass(frozen=True, eq=False)
class _Piece:
    """One top-level statement, with the comments above it and the docstring below it."""

    text: str
    is_block: bool
    binds: frozenset[str]
    serves: frozenset[str]
    """The piece is needed as soon as one of these names is."""
    uses: frozenset[str]
    imports: frozenset[tuple[str, str]]
    """The module after `from`, or `""`, and what follows `import`."""


def bundle(names: Iterable[str] | None = None) -> Bundle:
    """Collect the given names of the runtime, and all that they need. `None` asks for the whole of it."""
    return _joined(_pieces() if names is None else _needed(set(names), _pieces()))


def trimmed(paths: Sequence[Path], names: Iterable[str]) -> str:
    """Join modules into one that has the given names, all that they need, and the last module's docstring."""
    modules = [SourceModule(path.read_text(encoding="utf-8"), str(path), path.stem) for path in paths]
    docstring = "\n".join(modules[-1].lines[: modules[-1].tree.body[0].end_lineno])
    pieces = [piece for module in modules for piece in _pieces_of(module)]
    return dataclasses.replace(_joined(_needed(set(names), pieces)), docstring=docstring).text


def extend(earlier: SourceModule, names: Iterable[str]) -> Bundle:
    """Add `names` to a module that this or an earlier release bundled. It keeps every public name."""
    own, names = list(_pieces_of(earlier)), set(names)
    present = {name: piece for piece in own for name in piece.binds}
    wanted = _needed(names, _pieces())
    # A public name keeps its meaning from release to release. A private one need not, and the first release also
    # wrote shortened forms of the emulator's helpers.
    is_compatible = not any(map(is_emulated, names)) and all(
        _is_same_code(piece, present[name])
        for piece in wanted
        for name in piece.binds & present.keys()
        if name[0] == "_"
    )
    if is_compatible:
        return _joined([*own, *(piece for piece in wanted if piece.serves.isdisjoint(present))])
    public, known = {name for name in present if name[0] != "_"}, bundle().names
    current = _needed(names | (public & known), _pieces())
    replaced = {name for piece in current for name in piece.binds}
    return _joined([*current, *_needed(public - known, [p for p in own if p.serves.isdisjoint(replaced)])])


def _is_same_code(first: _Piece, second: _Piece) -> bool:
    return ast.dump(ast.parse(first.text)) == ast.dump(ast.parse(second.text))


def _joined(ordered: list[_Piece]) -> Bundle:
    text = ""
    for index, piece in enumerate(ordered):
        if index and (piece.is_block or ordered[index - 1].is_block):
            text += "\n\n"
        text += f"{piece.text}\n"
    imports = import_lines([_FUTURE, *(entry for piece in ordered for entry in piece.imports)])
    return Bundle(imports, text, frozenset(name for piece in ordered for name in piece.binds))


def _needed(names: set[str], pieces: list[_Piece]) -> list[_Piece]:
    """Return the pieces that serve `names`, and all that those use, in their order."""
    serving = collections.defaultdict(list)
    for piece in pieces:
        for name in piece.serves:
            serving[name].append(piece)
    if unknown := names - set(serving):
        raise ValueError(f"the runtime has no {', '.join(sorted(unknown))}")
    kept: set[_Piece] = set()
    while names:
        found = {piece for name in names for piece in serving[name]} - kept
        kept |= found
        names = {name for piece in found for name in piece.uses}
    return [piece for piece in pieces if piece in kept]


@functools.cache
def _pieces() -> list[_Piece]:
    """Return the pieces of the whole runtime. Every module comes after those that it imports."""
    modules = {}
    for path in sorted(path for path in _FOLDER.glob("*/*.py") if path.stem != "__init__"):
        name = ".".join([_PACKAGE, *path.relative_to(_FOLDER).with_suffix("").parts])
        modules[name] = SourceModule(path.read_text(encoding="utf-8"), str(path), name)
    graph = {
        name: sorted({origin.rpartition(".")[0] for origin in module.imports.values()} & set(modules))
        for name, module in modules.items()
    }
    pieces: list[_Piece] = []
    for name in graphlib.TopologicalSorter(graph).static_order():
        pieces += _pieces_of(
            _with_unique_private_names(modules[name], {bound for piece in pieces for bound in piece.binds})
        )
    aliases = "\n".join(f"{former} = {current}" for former, current in ALIASES.items())
    for piece in _pieces_of(SourceModule(aliases, "<aliases>")):
        pieces.append(dataclasses.replace(piece, uses=frozenset(ALIASES[name] for name in piece.binds)))
    return pieces


def _with_unique_private_names(module: SourceModule, taken: set[str]) -> SourceModule:
    """Give the module's private names a suffix where another module has them. No other module imports those."""
    clashes = {name for name in taken.intersection(module.definitions) if name.startswith("_")}
    if not clashes:
        return module
    ends = set()
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Name) and node.id in clashes:
            ends.add((node.lineno - 1, node.col_offset + len(node.id)))
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name in clashes and not node.col_offset:
            ends.add((node.lineno - 1, module.lines[node.lineno - 1].index(node.name) + len(node.name)))
    lines, suffix = [line.encode() for line in module.lines], f"_in_{module.name.rpartition('.')[2]}".encode()
    for line, end in sorted(ends, reverse=True):
        lines[line] = lines[line][:end] + suffix + lines[line][end:]
    return SourceModule(b"\n".join(lines).decode(), module.path, module.name)


def _pieces_of(module: SourceModule) -> Iterator[_Piece]:
    body = module.tree.body
    defined = {name for statement in body for name in _bound_by(statement)}
    visible = defined | {name for name, origin in module.imports.items() if origin.startswith(_OWN)}
    external = list(_external_imports(module))
    floor = 0
    for index, statement in enumerate(body):
        start, floor = floor, statement.end_lineno or 0
        if isinstance(statement, (ast.Import, ast.ImportFrom)) or _is_docstring(statement):
            continue
        last = body[index + 1] if body[index + 1 :] and _is_docstring(body[index + 1]) else statement
        mentioned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        binds = _bound_by(statement)
        yield _Piece(
            "\n".join(module.lines[start : last.end_lineno]).strip("\n"),
            isinstance(statement, (ast.FunctionDef, ast.ClassDef)),
            frozenset(binds),
            frozenset(binds or _changed_by(statement) & visible or defined),
            frozenset(mentioned & visible),
            frozenset(entry for name, entry in external if name in mentioned),
        )


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _bound_by(statement: ast.stmt) -> set[str]:
    names = set()
    for node in flat_statements([statement]):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [part for target in targets for part in ast.walk(target)]
            names |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return names


def _changed_by(statement: ast.stmt) -> set[str]:
    """Return the names that a statement which binds none acts on, as in `TABLE.update(...)` or `fx.wrap("name")`."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.value, ast.Name):
            names.add(node.value.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return names


def _external_imports(module: SourceModule) -> Iterator[tuple[str, tuple[str, str]]]:
    for node in module.tree.body:
        origin = node.module or "" if isinstance(node, ast.ImportFrom) else ""
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not origin.startswith((_OWN, "__future__")):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], (origin, ast.unparse(alias))
