"""One parsed file, and the functions in it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Iterator

from rewriter.errors import UsageError

MAX_CHARACTERS = 20_000_000
MAX_NESTING = 120
# A patch carries its own copy of the runtime: as a module of this name, or between these two lines.
CARRIED_MODULE = "trace_helpers"
CARRIED_START = "# Tracing helpers, from trace-rewriter. In eager mode each one is plain Python."
CARRIED_END = "# End of the tracing helpers."
_JAX_PACKAGES = ("jax", "flax", "trax")
_JAX_IMPORT = re.compile(r"(?:import|from|,) +(?:jax|flax|trax)\b")


@dataclasses.dataclass(frozen=True, eq=False)
class SourceFunction:
    module: SourceModule
    node: ast.FunctionDef
    qualname: str
    owner: ast.ClassDef | None
    """The class whose body holds the definition."""

    @property
    def first_line(self) -> int:
        """Return the line of the first decorator, as in `co_firstlineno`."""
        return min([self.node.lineno, *(decorator.lineno for decorator in self.node.decorator_list)])

    @property
    def is_nested(self) -> bool:
        return "<locals>" in self.qualname

    @property
    def may_be_torch(self) -> bool:
        """Return whether this may be torch code.

        In a file that uses both torch and jax, a function that names neither is, unless jax is the file's subject.
        """
        module = self.module
        if not module.uses_jax or module.dialect == "jax":
            return not module.uses_jax
        names = {node.id for node in ast.walk(self.node) if isinstance(node, ast.Name)}
        if names & module.aliases_of("torch", *_JAX_PACKAGES):
            return bool(names & module.aliases_of("torch"))
        is_optional = not any(
            name.partition(".")[0] in _JAX_PACKAGES
            for node in module.tree.body
            if isinstance(node, (ast.Import, ast.ImportFrom))
            for name in module.imported_by(node).values()
        )
        return is_optional or any(node.name == "forward" for node in module.functions)

    def __repr__(self) -> str:
        return f"<{self.module.name}.{self.qualname}>"


class SourceModule:
    """A parsed file. `text` has `\\n` line ends. `name` is the dotted name under which it is imported."""

    def __init__(self, text: str, path: str, name: str = "") -> None:
        self.text, self.path, self.name = text, path, name
        if len(text) > MAX_CHARACTERS:
            raise UsageError(f"{path}: longer than the limit of {MAX_CHARACTERS:,} characters")
        try:
            self.tree = ast.parse(text, path)
        except SyntaxError as error:
            raise UsageError(f"{path}:{error.lineno or 1}: not valid Python: {error.msg}") from error
        except (ValueError, RecursionError, MemoryError) as error:
            raise UsageError(f"{path}: not valid Python: {error or 'nested too deeply'}") from error

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """Return the module-level statements, those under `if` and `try` included."""
        return list(flat_statements(self.tree.body))

    @functools.cached_property
    def imports(self) -> dict[str, str]:
        """Return each imported name, and the dotted name that it stands for."""
        found: dict[str, str] = {}
        for statement in self.statements:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                found = self.imported_by(statement) | found
        return found

    def dotted(self, node: ast.expr) -> str:
        """Return the name that `node` spells, with an import's alias resolved. For a call, that of its function."""
        first, dot, rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).partition(".")
        return self.imports.get(first, first) + dot + rest

    def imported_by(self, statement: ast.Import | ast.ImportFrom) -> dict[str, str]:
        if isinstance(statement, ast.Import):
            tops = [(alias, alias.name.partition(".")[0]) for alias in statement.names]
            return {alias.asname or top: alias.name if alias.asname else top for alias, top in tops}
        parts = self.name.split(".")
        if self.path.endswith("__init__.py"):
            parts.append("__init__")
        base = (parts[: -statement.level] if statement.level else []) + [statement.module or ""]
        return {a.asname or a.name: ".".join(filter(None, [*base, a.name])) for a in statement.names}

    @functools.cached_property
    def definitions(self) -> dict[str, ast.AST]:
        return definitions_in(self.statements)

    @functools.cached_property
    def functions(self) -> dict[ast.FunctionDef, SourceFunction]:
        return {function.node: function for function in self._functions_in(self.tree.body, "", None)}

    @functools.cached_property
    def all_imports(self) -> dict[str, str]:
        """Return `imports`, and those inside functions and classes."""
        inner = [node for node in ast.walk(self.tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
        return {alias: name for node in inner for alias, name in self.imported_by(node).items()} | self.imports

    def aliases_of(self, *packages: str) -> set[str]:
        """Return the names under which the file imports anything from `packages`."""
        return {alias for alias, name in self.all_imports.items() if name.partition(".")[0] in packages}

    @functools.cached_property
    def uses_jax(self) -> bool:
        return bool(_JAX_IMPORT.search(self.text) and self.aliases_of(*_JAX_PACKAGES))

    @functools.cached_property
    def dialect(self) -> str:
        """Return `"jax"` for a file that imports jax, Flax or Trax and not torch, else `"torch"`."""
        return "jax" if self.uses_jax and not self.aliases_of("torch") else "torch"

    @functools.cached_property
    def is_runtime_copy(self) -> bool:
        is_named = self.name.rpartition(".")[2] == CARRIED_MODULE
        return is_named and "from trace-rewriter" in (ast.get_docstring(self.tree) or "")

    @functools.cached_property
    def _carried_lines(self) -> range:
        if CARRIED_START not in self.lines or CARRIED_END not in self.lines:
            return range(len(self.lines) + 1 if self.is_runtime_copy else 0)
        return range(self.lines.index(CARRIED_START), self.lines.index(CARRIED_END) + 1)

    def is_carried(self, node: ast.AST) -> bool:
        """Return whether the definition belongs to a copy of the runtime."""
        return getattr(node, "lineno", -1) in self._carried_lines

    def _functions_in(self, body: list[ast.stmt], prefix: str, owner: ast.ClassDef | None) -> Iterator[SourceFunction]:
        for node in flat_statements(body):
            if isinstance(node, ast.ClassDef):
                yield from self._functions_in(node.body, f"{prefix}{node.name}.", node)
            elif isinstance(node, ast.FunctionDef):
                yield SourceFunction(self, node, prefix + node.name, owner)
                yield from self._functions_in(node.body, f"{prefix}{node.name}.<locals>.", None)


@functools.lru_cache(maxsize=32)
def parents_in(root: ast.AST) -> dict[ast.AST, ast.AST]:
    """Return the parent of each node below `root`."""
    return {child: parent for parent in ast.walk(root) for child in ast.iter_child_nodes(parent)}


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """Return the statement lists directly inside a compound statement."""
    blocks = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    blocks += [part.body for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))]
    return [block for block in blocks if isinstance(block, list) and block]


def flat_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield every statement of one scope, in source order."""
    pending = body[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            pending += [inner for block in blocks_of(statement) for inner in block][::-1]


def definitions_in(statements: list[ast.stmt]) -> dict[str, ast.AST]:
    """Return each name that the statements bind to a function, a class or an expression."""
    found: dict[str, ast.AST] = {}
    for statement in statements:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            found[statement.name] = statement
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    found[target.id] = statement.value
    return found


def mangled(name: str, cls: ast.ClassDef) -> str:
    """Return the name that Python looks up for `name` inside the class."""
    return f"_{cls.name.lstrip('_')}{name}" if name.startswith("__") and not name.endswith("__") else name


def nesting_of(node: ast.AST) -> int:
    level, depth = [node], 0
    while level:
        level, depth = [child for parent in level for child in ast.iter_child_nodes(parent)], depth + 1
    return depth
