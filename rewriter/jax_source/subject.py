"""The JAX file that a rule looks at: one draft, since an edit may touch a transform, its callers and the imports."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import re
from typing import Any

from rewriter.analysis.facts import Facts
from rewriter.engine.draft import Draft
from rewriter.engine.options import Options
from rewriter.engine.subject import Subject
from rewriter.jax_source.program import JaxProgram, top_level
from rewriter.jax_source.reach import Reach
from rewriter.sources.module import SourceModule


@dataclasses.dataclass(frozen=True)
class FileDraft(Draft):
    """`node` is a function whose body is the file."""

    module: Any = None

    @classmethod
    def of_module(cls, module: SourceModule, origins: list[int] | None = None) -> FileDraft:
        return cls(top_level(module).node, module.lines, origins, module)

    def parse(self, lines: list[str], origins: list[int]) -> FileDraft:  # type: ignore[override]
        return self.of_module(SourceModule("\n".join(lines), self.module.path, self.module.name), [0, *origins])

    @functools.cached_property
    def indent_unit(self) -> str:
        blocks = (node for node in self.node.body if isinstance(node, (ast.FunctionDef, ast.ClassDef)))
        return next(filter(None, (self.indent_at(node.body[0].lineno) for node in blocks)), "    ")


class JaxSubject(Subject):
    program: JaxProgram

    def __init__(self, program: JaxProgram, draft: Draft, options: Options) -> None:
        facts: Facts = program.facts_of([program.module])
        super().__init__(program, program.units[program.top], draft, facts, options, set())
        self.reach = Reach(program)
        guards = {
            test for test in facts.tests if "jax" in facts.value(test).true_under | facts.value(test).false_under
        }
        facts.tests = {test for test in facts.tests - guards if self.is_traceable(test)}
        self._taken: dict[ast.AST, set[str]] = {}

    def is_traceable(self, node: ast.AST) -> bool:
        return self.program.scopes.get(node) in self.reach.traceable and "jax" not in self.facts.excluded.get(node, ())

    def find(self, *types: Any, guarded: bool = False, under: str = "jax") -> list[Any]:
        """Return the nodes that jax may trace, in source order. With `guarded`, those of host code too."""
        nodes = [node for kind in types for node in self._by_type.get(kind, ()) if guarded or self.is_traceable(node)]
        return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))

    def fresh_at(self, node: ast.AST, name: str) -> str:
        """Return `name`, or a numbered form of it, that the outermost function around `node` does not use yet."""
        scopes = [outer for outer in self.ancestors(node) if isinstance(outer, ast.FunctionDef)]
        scope = scopes[max(len(scopes) - 2, 0)]
        if scope not in self._taken:
            self._taken[scope] = set(re.findall(r"\w+", ast.unparse(scope))) | set(self.program.module.all_imports)
        options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        found = next(option for option in options if option not in self._taken[scope])
        self._taken[scope].add(found)
        return found
