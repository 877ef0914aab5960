"""Finds where the attributes of a module are held, set and read."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from rewriter.analysis.construction import initialiser_of
from rewriter.analysis.facts import Facts
from rewriter.analysis.references import Instance
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import assignments_of


def built_instances(subject: Subject, modules: Iterable[Instance]) -> list[Any]:
    """Return the objects that `modules` stand for in a built model. A rewrite of a file has none."""
    resolver: Any = subject.program.resolver
    return [instance for module in modules for instance in resolver.instances(module)] if resolver.is_live else []


def initial_values(subject: Subject, path: str) -> list[ast.expr]:
    """Return the expressions that the `__init__` beside the function assigns to `path`, such as `self.table`."""
    if (initialiser := initialiser_of(subject.unit.source)) is None:
        return []
    assignments = [pair for node in ast.walk(initialiser.node) for pair in assignments_of(node)]
    return [value for target, value in assignments if ast.unparse(target) == path]


def other_functions(subject: Subject) -> list[Facts]:
    """Return the facts of every function of the forward pass but this one."""
    return [facts for unit, facts in subject.program.analysed() if unit is not subject.unit]


def read_for_device_or_dtype(nodes: Iterable[ast.AST]) -> set[ast.expr]:
    """Return the `x` of each `x.device` and `x.dtype` among the nodes. These reads do not depend on its values."""
    return {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("device", "dtype")}
