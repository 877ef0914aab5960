"""Names library functions as the file at hand does, and adds the imports and helpers that an edit lacks."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.liveness import assigned_names, in_scope, local_names
from rewriter.engine.code import Change, InsertBefore, escaped, statements
from rewriter.jax_source import contracts
from rewriter.jax_source.resolver import helper_kind
from rewriter.jax_source.subject import JaxSubject
from rewriter.sources.module import flat_statements
from rewriter.transforms.jax_source import helpers


class Imports:
    """The imports and helpers of one edit at `at`. Its `changes` go with the edit's own."""

    def __init__(self, subject: JaxSubject, at: ast.AST) -> None:
        self._subject, self._at, self._module = subject, at, subject.program.module
        self._added: dict[str, Change] = {}

    @property
    def changes(self) -> list[Change]:
        return list(self._added.values())

    def name(self, dotted: str) -> str:
        """Return the file's name for a library function, such as `jnp.where` for `jax.numpy.where`."""
        visible = [(alias, name) for _, alias, name in self._imports() if f"{dotted}.".startswith(f"{name}.")]
        if visible:
            alias, name = max(visible, key=lambda pair: len(pair[1]))
            return alias + dotted[len(name) :]
        package = dotted.rpartition(".")[0] if dotted.startswith(contracts.LINEN) else dotted.partition(".")[0]
        if package not in self._added:
            self._added[package] = InsertBefore(self._below_imports(package), statements(f"import {package}"))
        return dotted

    def helper(self, kind: str) -> str:
        """Return the name of one of the functions in `helpers`, and add it to the file if it is missing."""
        body = self._subject.node.body
        user = next(node for node in (self._at, *self._subject.ancestors(self._at)) if node in body)
        earlier = [node for node in body[: body.index(user)] if isinstance(node, ast.FunctionDef)]
        if found := [node.name for node in earlier if helper_kind(node) == kind]:
            return found[0]
        options = itertools.chain([kind], (f"{kind}_{number}" for number in itertools.count(2)))
        name = next(option for option in options if not re.search(rf"\b{option}\b", self._module.text))
        text = inspect.getsource(getattr(helpers, kind)).replace(kind, name, 1)
        first = next(node for node in body if node is user or isinstance(node, (ast.FunctionDef, ast.ClassDef)))
        above = [node for node in body[: body.index(user)] if isinstance(node, (ast.Import, ast.ImportFrom))]
        imported = {alias: name for node in above for alias, name in self._module.imported_by(node).items()}
        text = text.replace("    import jax\n\n", "") if imported.get("jax") == "jax" else text
        if alias := next((alias for alias, name in imported.items() if name == "jax.numpy"), ""):
            text = text.replace("jax.numpy.", f"{alias}.")
        self._added[kind] = InsertBefore(first, statements(escaped(text)))
        return name

    def _imports(self) -> Iterator[tuple[Any, str, str]]:
        """Yield the imports that have run, and are not shadowed, where the edit is. Innermost first."""
        hidden: set[str] = set()
        for scope in self._subject.ancestors(self._at):
            if isinstance(scope, ast.FunctionDef):
                others = [node for node in in_scope(scope.body) if isinstance(node, (ast.Assign, ast.For))]
                hidden |= set(assigned_names(others)) if scope is not self._subject.node else set()
                for node in flat_statements(scope.body):
                    if isinstance(node, (ast.Import, ast.ImportFrom)) and self._has_run(node):
                        found = self._module.imported_by(node).items()
                        yield from ((node, alias, name) for alias, name in found if alias not in hidden)
                hidden |= set(local_names(scope))

    def _has_run(self, statement: ast.stmt) -> bool:
        guard = self._subject.parent(statement)
        is_for_types = isinstance(guard, ast.If) and "TYPE_CHECKING" in ast.unparse(guard.test)
        return statement.lineno < self._at.lineno and not is_for_types  # type: ignore[attr-defined]

    def _below_imports(self, package: str) -> ast.stmt:
        """Return the statement above which `import package` belongs: beside the file's import of jax."""
        family = [node for node, _, name in self._imports() if name.partition(".")[0] in contracts.PACKAGES]
        anchor = family[0] if family else self._subject.statement_of(self._at)
        block = self._subject.draft.block_of(anchor)
        later = [node for node in family if node in block and ast.unparse(node).split()[1] > package]
        anchor = later[0] if later else anchor
        index = block.index(anchor)
        # The comments above a file's first statement are its header, and must stay on top.
        is_first = index == 0 and block is self._subject.node.body
        return block[index + 1] if family and (is_first or not later) and index + 1 < len(block) else anchor
