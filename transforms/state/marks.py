"""Finds branches that keep a length on a module, with tables that follow from that length alone."""

from __future__ import annotations

import ast
import dataclasses
import itertools

from rewriter.analysis.attribute_uses import loaded_name, stem, uses_around, uses_in, uses_of
from rewriter.analysis.effects import unit_effects
from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.references import Instance
from rewriter.analysis.state import changes_nothing, modules_of
from rewriter.analysis.syntax import is_name, name_of
from rewriter.analysis.values import DATA, Kind
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import SYMBOLS, NoPlainForm
from rewriter.transforms.branches.plain_operators import may_run_anyway
from rewriter.transforms.state.arms import Arm, Write


@dataclasses.dataclass(frozen=True)
class HighWaterMark:
    name: str
    """The attribute that holds the length."""
    modules: set[Instance]
    span: list[ast.If]
    branches: list[ast.If]
    """Those of `span` and their `elif` parts, one for each arm."""
    arms: list[Arm]
    variable: str
    """The variable for the length in the traced form."""
    reads: set[ast.AST]
    """The places in the tests that read the attribute."""
    alias: str
    """A variable that was given the attribute before the branches, and that the tests read. May be empty."""
    is_integer: bool

    @property
    def writes(self) -> list[Write]:
        return [arm.writes[self.name] for arm in self.arms]

    @property
    def tables(self) -> list[str]:
        """Return the names of the tensors that every arm sets."""
        names = [name for name in self.arms[0].writes if name != self.name]
        return [n for n in names if all(n in arm.writes and arm.writes[n].is_tensor for arm in self.arms)]

    @property
    def constants(self) -> list[Write]:
        """Return all other writes, which have to leave their attributes as they are."""
        return [w for arm in self.arms for name, w in arm.writes.items() if name not in (self.name, *self.tables)]


def find_mark(subject: Subject, first: ast.If) -> HighWaterMark:
    """Describe the branches that open with `if length > self.longest:` and set that, or raise `NoPlainForm`."""
    match first.test:
        case ast.Compare(ast.Name() as length, [ast.Gt() | ast.GtE()], [kept]) | ast.Compare(
            kept, [ast.Lt() | ast.LtE()], [ast.Name() as length]
        ):
            pass
        case _:
            raise NoPlainForm
    sources = subject.traits.definitions(kept) if isinstance(kept, ast.Name) else [kept]
    names = {None if source is None else loaded_name(subject.facts, source) for source in sources}
    if len(names) != 1 or not (name := names.pop()) or not _is_length(subject, length):
        raise NoPlainForm
    block = subject.draft.block_of(first)
    span = list(itertools.takewhile(lambda node: _sets(subject, node, name), block[block.index(first) :]))
    branches = [branch for node in span for branch in _chain(subject, node)]
    variable = subject.fresh("longest")
    arms = [Arm(subject, span, branch.body, {length.id: variable}) for branch in branches]
    if not arms or any(name not in arm.writes for arm in arms) or length.id in assigned_names(span):
        raise NoPlainForm
    tested = [node for branch in branches for node in ast.walk(branch.test)]
    reads = {node for node in tested if loaded_name(subject.facts, node) == name}
    modules = modules_of(subject.facts, arms[0].writes[name].store.owner)
    alias, is_integer = name_of(kept), subject.traits.category(length) == "int"
    mark = HighWaterMark(name, modules, span, branches, arms, variable, reads, alias, is_integer)  # type: ignore[arg-type]
    if alias and (alias in subject.live_after(span[-1]) or alias in assigned_names(span)):
        raise NoPlainForm
    _require_replayable(subject, mark, length.id)
    _require_private(subject, mark, {inner for source in sources if source for inner in ast.walk(source)})
    return mark


def _is_length(subject: Subject, length: ast.Name) -> bool:
    """Return whether it is a 0-d tensor that counts: of an integer dtype, or one more than a largest position."""
    sources = subject.traits.definitions(length)
    counts = all(isinstance(source, ast.BinOp) and ast.unparse(source).endswith(" + 1") for source in sources)
    category = subject.traits.category(length)
    is_tensor = subject.value(length).only(Kind.TENSOR | Kind.INPUT) and subject.traits.is_scalar(length)
    return is_tensor and (category == "int" or (category is None and counts))


def _sets(subject: Subject, node: ast.stmt, name: str) -> bool:
    return isinstance(node, ast.If) and any(stem(store.name) == name for store in subject.effects([node]).stores)


def _chain(subject: Subject, node: ast.stmt) -> list[ast.If]:
    if not isinstance(node, ast.If) or len(node.orelse) > 1:
        raise NoPlainForm
    return [node, *(_chain(subject, node.orelse[0]) if node.orelse else [])]


def _require_replayable(subject: Subject, mark: HighWaterMark, length: str) -> None:
    """Require that each test is one tensor, and that each arm's tables follow from the length that it kept."""
    for branch, arm, write in zip(mark.branches, mark.arms, mark.writes, strict=True):
        is_conjunction = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.And)
        parts = branch.test.values if isinstance(branch.test, ast.BoolOp) and is_conjunction else [branch.test]
        for part in parts:
            if not (isinstance(part, ast.Compare) and len(part.ops) == 1 and type(part.ops[0]) in SYMBOLS):
                raise NoPlainForm
            for side in (part.left, *part.comparators):
                is_kept = side in mark.reads or ast.unparse(side) in (length, mark.alias)
                if not is_kept and not _is_number(subject, side):
                    raise NoPlainForm
        if not any(is_name(node, length) for node in ast.walk(branch.test)):
            raise NoPlainForm
        if write.source is None:
            raise NoPlainForm
        uses_length = any(is_name(node, length) for node in in_scope(branch.body))
        if not (is_name(write.source, length) if uses_length else _is_number(subject, write.source)):
            raise NoPlainForm
        if any(is_name(node, mark.alias) for node in in_scope(arm.body)):
            raise NoPlainForm
    if not mark.tables or any(write.source is not None or write.is_tensor for write in mark.constants):
        raise NoPlainForm


def _is_number(subject: Subject, node: ast.expr) -> bool:
    """Return whether it is a literal integer, or a setting of the module."""
    is_setting = isinstance(node, ast.Attribute) and not subject.value(node).may_be(DATA | Kind.NONE)
    is_literal = isinstance(node, ast.Constant) and isinstance(node.value, int)
    return is_literal or (is_setting and may_run_anyway(subject, node))


def _require_private(subject: Subject, mark: HighWaterMark, aliased: set[ast.AST]) -> None:
    """Require that no other code needs the length, sees the last call's tables, or changes their inputs."""
    program, facts = subject.program, subject.facts
    inside = aliased | set(in_scope(mark.span))
    written = {name for arm in mark.arms for name in arm.writes}
    opening = [node for node in subject.scope_of(mark.span[0]).body if node.end_lineno < mark.span[0].lineno]  # type: ignore[operator]
    read = {use.name for use in uses_in(program, facts, [*opening, *mark.span]) if use.store is None} - written
    for use in (use for use in uses_of(program, subject.unit, facts, mark.modules) if use.node not in inside):
        is_changed = use.name in read and use.store is not None and not changes_nothing(use.facts, use.store)
        if use.name == mark.name or is_changed:
            raise NoPlainForm
    before, after = uses_around(program, subject.unit, facts, mark.span)
    clashes = [*before, *(use for use in after if use.store is not None)]
    if any(use.name in mark.tables and use.modules & mark.modules for use in clashes):
        raise NoPlainForm
    changed = [target for unit, _ in program.analysed() for target in unit_effects(program, unit).mutated]
    if any(isinstance(target, ast.Attribute) and target.attr in read | written for target in changed):
        raise NoPlainForm
