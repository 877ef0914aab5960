"""Puts a patch together."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence

from rewriter.analysis.program import Evidence
from rewriter.analysis.text_resolver import holds_models
from rewriter.delivery.module_text import extended, with_functions
from rewriter.delivery.patch.blockers import FileEdits, Reach, edit_file
from rewriter.delivery.patch.copies.find import CopyFinder
from rewriter.delivery.patch.copies.propagate import EditedCopies, propagate
from rewriter.delivery.patch.helpers import Helpers, with_helpers
from rewriter.delivery.patch.repository import Repository
from rewriter.delivery.patch.style import kept_formatted, rewrapped
from rewriter.delivery.patch.users import initialisers_of
from rewriter.engine.draft import Draft
from rewriter.engine.options import Options
from rewriter.engine.run import runtime_alias
from rewriter.errors import UsageError
from rewriter.findings import Finding
from rewriter.sources.discovery import generated_from
from rewriter.sources.module import SourceFunction, SourceModule

MAX_SHARED_FILES = 12
_KEEPS_STATE = re.compile(r"\.(stateful|stateless|rollback_unless)\(")


@dataclasses.dataclass
class Patch:
    repository: Repository
    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    """The new text of each file, with `\\n` line ends."""
    entries: list[str] = dataclasses.field(default_factory=list)
    """Files with a model that runs the edited code."""
    inputs: list[str] = dataclasses.field(default_factory=list)
    """The files that were read for blockers."""
    helpers: list[Helpers] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    deferred: dict[SourceFunction, SourceFunction] = dataclasses.field(default_factory=dict)
    """The functions that are left to a patch of their own, each with its origin."""
    notices: list[str] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)


def build_patch(
    repository: Repository,
    files: Sequence[str],
    options: Options,
    wide: bool = False,
    named: Sequence[str] = (),
    evidence: Evidence | None = None,
) -> Patch:
    """Return the patch for `files`. Code that many other models share is left out, unless `wide` is set.

    A file of helpers that no model imports is left alone, unless it is among the `named` paths.
    """
    builder = _Builder(Patch(repository), options, evidence or Evidence())
    for path in dict.fromkeys(path for file in files for path in generated_from(file) or [file]):
        try:
            builder.add(repository.module(path), wide, path in named)
        except UsageError as error:
            builder.patch.errors.append(str(error))
    return builder.finished()


class _Builder:
    def __init__(self, patch: Patch, options: Options, evidence: Evidence) -> None:
        self.patch, self.options, self.evidence = patch, options, evidence
        self.finder = CopyFinder(patch.repository)
        self.functions: dict[SourceFunction, list[str]] = {}
        self.whole: dict[SourceModule, Draft] = {}
        self.reach = Reach()
        self.completed: set[tuple[SourceModule, object]] = set()
        self.setups: dict[SourceFunction, dict[str, None]] = collections.defaultdict(dict)
        """The statements that each `__init__` gains."""

    def add(self, module: SourceModule, wide: bool, is_named: bool) -> None:
        """Edit one file, and the copies of its edited functions."""
        reached = None
        if not holds_models(module) and not module.uses_jax:
            reached = self.reach.in_helpers(module) or None
            if reached is None and not is_named:
                return
        self.patch.inputs.append(module.path)
        edits = self._edit(module, lambda source: reached is None or source.qualname in reached)
        copies_of = {} if wide else self._copies_of(edits, MAX_SHARED_FILES)
        shared = {function: copies.origin for function, copies in copies_of.items() if copies.origin}
        files = {copy.module for function in shared for copy in copies_of[function].edited}
        # `__init__` changes only for the sake of other methods.
        if len(files) > MAX_SHARED_FILES and any(f not in shared and f.node.name != "__init__" for f in copies_of):
            blocked = {finding.function for finding in edits.findings if finding.blocks}
            edits = self._edit(module, lambda s: s not in shared and (reached is None or s.qualname in reached))
            self.patch.deferred |= {f: origin for f, origin in shared.items() if f.qualname in blocked}
        self.patch.findings += edits.findings
        if edits.whole:
            self.whole[module] = edits.whole
        if edits.whole and "# Copied from" in module.text:
            path = self.patch.repository.relative(module.path)
            self.patch.notices.append(f"{path}: origins and copies of its JAX code need a patch of their own.")
        if edits.functions or edits.whole:
            self.patch.entries += self.reach.importers.of(module.path) if reached else [module.path]
        self._apply_to_copies(edits)

    def _edit(self, module: SourceModule, allowed: Callable[[SourceFunction], bool]) -> FileEdits:
        return edit_file(module, self.patch.repository, self.options, allowed, self.evidence)

    def _copies_of(self, edits: FileEdits, limit: int | None = None) -> dict[SourceFunction, EditedCopies]:
        new = {function: lines for function, lines in edits.functions.items() if function not in self.functions}
        return {function: propagate(function, lines, self.finder, limit) for function, lines in new.items()}

    def _apply_to_copies(self, edits: FileEdits) -> None:
        copies_of = self._copies_of(edits)
        for function, setup in edits.setups.items():
            for copy in copies_of[function].edited if function in copies_of else [function]:
                for initialiser in initialisers_of(copy, self.patch.repository):
                    self.setups[initialiser] |= dict.fromkeys(setup)
        received: dict[tuple[SourceModule, object], set[SourceFunction]] = collections.defaultdict(set)
        for function, copies in copies_of.items():
            for copy, lines in copies.edited.items():
                self.functions.setdefault(copy, _with_alias(lines, function.module, copy.module))
                received[copy.module, copy.owner].add(function)
            for modular in copies.missed:
                place = f"{self.patch.repository.relative(modular.module.path)}:{modular.node.lineno}"
                self.patch.notices.append(f"{place}: the edit of {function.qualname} has to be repeated here by hand.")
        # A class that got a branch, and not the `forward` that keeps its state, would export and be silently wrong.
        for (module, owner), sources in received.items():
            siblings = {f for f in copies_of if f.owner is not None and f.owner in {s.owner for s in sources}}
            is_stateful = any(_KEEPS_STATE.search("".join(edits.functions[f])) for f in siblings)
            is_modular = module.name.rpartition(".")[2].startswith("modular_")
            if is_stateful and siblings - sources and not is_modular and (module, owner) not in self.completed:
                self.completed.add((module, owner))
                self._apply_to_copies(self._edit(module, lambda source, owner=owner: source.owner is owner))  # type: ignore[misc]

    def finished(self) -> Patch:
        for function, setup in self.setups.items():
            lines = self.functions.get(function, Draft.of(function).own_lines)
            draft = Draft.parse(lines, [function.first_line] * len(lines))
            self.functions[function] = extended(draft, list(setup), self.options).own_lines
        by_module: dict[SourceModule, list[SourceFunction]] = collections.defaultdict(list)
        for function in self.functions:
            by_module[function.module].append(function)
        edited, width = {}, self.options.line_length
        for module, functions in by_module.items():
            lines = with_functions(module, {function: self.functions[function] for function in functions}, None)
            # A copy's names are of other lengths.
            lines = rewrapped(module, SourceModule("\n".join(lines), module.path, module.name), width)
            edited[module] = SourceModule("\n".join(lines), module.path, module.name)
        for module, draft in self.whole.items():
            lines = with_functions(module, {f: self.functions[f] for f in by_module[module]}, draft)
            edited[module] = SourceModule("\n".join(lines), module.path, module.name)
        self.patch.texts, self.patch.helpers = with_helpers(edited, self.patch.repository, width)
        for module in edited:
            self.patch.texts[module.path] = kept_formatted(module.text, self.patch.texts[module.path], width)
        return self.patch


def _with_alias(lines: list[str], source: SourceModule, target: SourceModule) -> list[str]:
    ours, theirs = runtime_alias(source), runtime_alias(target)
    return lines if ours == theirs else [re.sub(rf"(?<![\w.]){ours}\.", f"{theirs}.", line) for line in lines]
