"""Applies the rules to one function, round by round, until none has an edit left."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import itertools
import os
import re

from rewriter.analysis.confidence import Confidence
from rewriter.analysis.contracts import SCRIPTERS
from rewriter.analysis.facts import Facts
from rewriter.analysis.libraries import GUARDS
from rewriter.analysis.optionals import deciding_places
from rewriter.analysis.program import Program, Unit, reachable
from rewriter.engine.draft import Draft
from rewriter.engine.edits import RenderedEdit, lacks_torch, render_edit, without_overlaps
from rewriter.engine.findings import diff_between, distinct, finding_for, internal_failure, status_of
from rewriter.engine.formatting import formatted
from rewriter.engine.options import Options
from rewriter.engine.rule import Edit, Outcomes, Refusal, Rule, Stage
from rewriter.engine.subject import Subject
from rewriter.findings import Finding
from rewriter.sources.module import CARRIED_MODULE, SourceModule

MAX_ROUNDS = 400
MAX_REPEATS = 32
"""In how many rounds a rule may edit the same code. Lowering copies code, so one round is not enough."""
NEEDS_EMULATOR = "No rule has a plain form for it. Change it by hand, or leave out `--plain` to use the emulator."
_SKIP = re.compile(r"#\s*rewriter:\s*skip\b")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one function."""

    unit: Unit
    draft: Draft
    facts: Facts | None
    findings: tuple[Finding, ...] = ()
    setup: tuple[str, ...] = ()
    """Statements for the end of `__init__`, in which the instance is `self`."""
    is_blocked: bool = False
    """Whether anything is left that may stop a wanted tracer, reported or not."""

    @property
    def is_edited(self) -> bool:
        return self.draft.origins is not None


@functools.lru_cache(maxsize=64)
def runtime_alias(module: SourceModule) -> str:
    """Return the name under which rewritten code in `module` refers to the runtime."""
    imported = [a for a, name in module.imports.items() if name == "rewriter.runtime" or name.endswith(CARRIED_MODULE)]
    options = itertools.chain(imported, ["rt", "trace_rt"], (f"trace_rt_{n}" for n in itertools.count(2)))
    return next(name for name in options if name in imported or not re.search(rf"\b{name}\b", module.text))


class Run:
    """Rewrites one function, with or without the emulator, as `program.emulates` says."""

    def __init__(self, program: Program, unit: Unit, options: Options, stuck: set[Unit]) -> None:
        self.program, self.unit, self.options, self.stuck = program, unit, options, stuck
        self.runtime = runtime_alias(unit.source.module)
        self.original = Draft.of(unit.source)
        self.rules = self._rules()
        self.skipped = skipped_lines(self.original)
        self.kept: dict[int, Finding] = {}
        """The lines whose edits were taken back, and the refusal that caused it."""
        self.final: set[Finding] = set()
        """The refusals that neither take edits back nor call for another attempt."""

    def _rules(self) -> list[Rule]:
        rules = self.options.rules_for(self.unit.source)
        if self.program.emulates:
            return [rule for rule in rules if rule.attempt != "plain"]
        plain = [rule for rule in rules if rule.attempt != "emulated"]
        # Where shapes must be static, the emulator's rules come last, and only say what is left for them.
        return plain if self.options.is_torch_only else [*plain, *(r for r in rules if r.attempt == "emulated")]

    def _first_facts(self, facts: Facts) -> Facts:
        """Return the facts of the original text for this attempt.

        Without the emulator, a test for `None` is plain Python, and a guard need only cover the wanted tracers.
        """
        has_guard = self.options.is_torch_only and any(site.name in GUARDS for site in facts.calls.values())
        if self.program.emulates or not (has_guard or any(map(deciding_places, facts.values.values()))):
            return facts
        return self.program.analyse_again(self.unit, self.original.node, None)

    def outcome(self) -> Outcome:
        unit = self.unit
        if unit.failure:
            reason = f"The function was not analysed: {unit.failure}."
            failure = internal_failure(unit, reason, "Please report this, unless splitting it helps.")
            return Outcome(unit, self.original, unit.facts, (failure,))
        if unit.facts is None or not self.rules:
            return Outcome(unit, self.original, unit.facts)
        if _is_scripted(unit):
            return Outcome(unit, self.original, unit.facts, tuple(self.survey()))
        self.program.use_runtime_as(self.runtime)
        try:
            facts = self._first_facts(unit.facts)
            while (outcome := self._attempt(facts)) is None:
                pass
            return outcome
        except Exception as error:
            return Outcome(unit, self.original, unit.facts, (self._crash(error),), is_blocked=True)

    def _crash(self, error: Exception) -> Finding:
        """Return the finding for a fault in a rule, which costs this function and no more."""
        if os.environ.get("REWRITER_DEBUG"):
            raise error
        reason = f"The rewriter failed on this function ({type(error).__name__}: {error})."
        return internal_failure(self.unit, reason, "Please report this, with the function's source.")

    def survey(self) -> list[Finding]:
        """Return the certain blockers, one for each line, from one run of each rule on the original text."""
        if self.unit.facts is None:
            return list(self.outcome().findings)
        subject = self._subject(self.original, self._first_facts(self.unit.facts))
        try:
            answers = [(rule, answer) for rule in self.rules if rule.blocks for answer in rule.run(subject)]
        except Exception as error:
            return [self._crash(error)]
        # Rules come in the order in which they run, so the first to speak of a line is the one that would take it on.
        by_line: dict[int, Finding] = {}
        sizes_vary = self.options.target in ("export", "onnx", "fx") or bool(self.options.only)
        confidence = Confidence(subject.facts, sizes_vary)
        edited = {a.at for _, a in answers if isinstance(a, Edit)}
        for rule, answer in answers:
            is_taken = rule.stage is Stage.REPORT and answer.at in edited and answer.blocks is None
            if answer.reason and not is_taken and confidence.blocks(answer.at):
                finding = finding_for(subject, rule, answer)
                if self.options.tracers.intersection(finding.blocks):
                    by_line.setdefault(finding.line, finding)
        found = [finding for line, finding in sorted(by_line.items()) if line not in self.skipped]
        if found and _is_scripted(self.unit):
            advice = "TorchScript compiles this function, and cannot call the helpers. Remove its decorator."
            return [dataclasses.replace(finding, status="refused", advice=advice, note="") for finding in found]
        return found

    def _subject(self, draft: Draft, facts: Facts) -> Subject:
        return Subject(self.program, self.unit, draft, facts, self.options, self.stuck)

    def _analysed(self, draft: Draft) -> Facts:
        return self.program.analyse_again(self.unit, draft.node, draft.origins or [])

    def _attempt(self, facts: Facts) -> Outcome | None:
        """Edit until no rule has more. Return `None` if edits have to be taken back, and the attempt made again."""
        draft, fixed = self.original, []
        setup: dict[str, None] = {}
        prepared: dict[Finding, set[int]] = {}
        done: set[tuple[str, int]] = set()
        repeats: collections.Counter[tuple[str, int, str]] = collections.Counter()
        for _ in range(MAX_ROUNDS):
            subject = self._subject(draft, facts)
            rule, edits, left = self._next_edits(subject, done)
            if rule is None:
                break
            for key in {(rule.name, subject.place(e.edit.at)[1], ast.dump(e.edit.at)) for e in edits if e.edit}:
                repeats[key] += 1
                if repeats[key] > MAX_REPEATS:
                    raise RuntimeError(f"the rule {rule.name} does not converge: it matches its own output")
            splices = []
            for rendered in without_overlaps(edits):
                splices += rendered.splices
                setup |= dict.fromkeys(rendered.setup)
                if (edit := rendered.edit) is None:
                    continue
                fixed.append(dataclasses.replace(finding_for(subject, rule, edit), tier=rendered.tier))
                for node in edit.prepares:
                    lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
                    prepared.setdefault(fixed[-1], set()).update(map(draft.origin, lines))
                if not edit.changes:
                    done.add((rule.name, fixed[-1].line))
            if splices:
                draft = draft.spliced(splices)
                facts = self._analysed(draft)
        else:
            raise RuntimeError(f"the rule {rule and rule.name} does not converge")
        blockers = [finding for finding in left if finding.blocks and finding not in self.final]
        undone = {
            edit.line: blocker
            for edit, lines in prepared.items()
            for blocker in blockers[::-1]
            # An edit stays while it serves a tracer that the blocker does not stop.
            if blocker.line in lines and self.options.tracers.intersection(edit.blocks) <= set(blocker.blocks)
        }
        if undone:
            self.kept |= undone
            return None
        if draft is not self.original:
            draft = formatted(draft, self.original, self.options.line_length)
            facts = self._analysed(draft)
        findings = distinct(fixed, [*self.kept.values(), *left])
        diff = diff_between(self.unit, draft, list(setup)) if fixed else ""
        findings = [dataclasses.replace(f, diff=diff) if f.status == "fixed" else f for f in findings if f.reason]
        is_blocked = any(self.options.tracers.intersection(f.blocks) for f in (*self.kept.values(), *blockers))
        return Outcome(self.unit, draft, facts, tuple(findings), tuple(setup), is_blocked)

    def _next_edits(
        self, subject: Subject, done: set[tuple[str, int]]
    ) -> tuple[Rule | None, list[RenderedEdit], list[Finding]]:
        """Return the first rule that has edits, and those edits. If none has, return all that is left to report."""
        left = []
        for rule in self.rules:
            edits = []
            for answer in self._answers(rule, subject):
                _, line = subject.place(answer.at)
                stands_alone = rule.stage is Stage.GUARD and isinstance(answer, Edit) and not answer.prepares
                if line in self.skipped or (line in self.kept and not stands_alone) or (rule.name, line) in done:
                    continue
                if isinstance(answer, Refusal) or status_of(answer, self.options.unsafe) == "unsafe":
                    left.append(finding_for(subject, rule, answer))
                    if isinstance(answer, Refusal) and answer.is_final:
                        self.final.add(left[-1])
                elif (rendered := self._rendered(subject, rule, answer)) is not None:
                    edits.append(rendered)
                elif rule.blocks:
                    refusal = Refusal(answer.at, answer.reason, NEEDS_EMULATOR, answer.blocks or None)
                    left.append(finding_for(subject, rule, refusal))
            if edits:
                return rule, edits, []
        return None, [], left

    def _answers(self, rule: Rule, subject: Subject) -> Outcomes:
        """Run the rule. Under a release of torch that is too old for its edits, each becomes a refusal."""
        if self.options.torch is None or self.options.torch >= rule.needs_torch:
            return rule.run(subject)
        advice = "The edit for it needs torch {}.{} or later.".format(*rule.needs_torch)
        answers = rule.run(subject) if rule.blocks else ()
        return [Refusal(a.at, a.reason, advice, a.blocks) if isinstance(a, Edit) else a for a in answers]

    def _rendered(self, subject: Subject, rule: Rule, edit: Edit) -> RenderedEdit | None:
        """Render the edit. Return `None` if it needs the emulator, and this attempt does without."""
        if self.program.emulates:
            return render_edit(subject, edit, self.runtime)
        if rule.attempt == "emulated":
            return None
        rendered = render_edit(subject, edit, self.runtime)
        return None if rendered.tier == "emulated" or lacks_torch(subject.draft, rendered) else rendered


def _is_scripted(unit: Unit) -> bool:
    """Return whether TorchScript compiles the function on import: for its own decorator, or for that of a caller."""
    sources = [caller.source for caller in reachable([unit], lambda callee: callee.callers)]
    return any(s.module.dotted(decorator) in SCRIPTERS for s in sources for decorator in s.node.decorator_list)


def skipped_lines(draft: Draft) -> set[int]:
    """Return the lines of each statement with a `# rewriter: skip` comment on its first lines, or just above."""
    if not any(_SKIP.search(line) for line in draft.lines[max(draft.first - 2, 0) : draft.last]):
        return set()
    skipped: set[int] = set()
    for node in (node for node in ast.walk(draft.node) if isinstance(node, ast.stmt)):
        first, last, body = draft.start_of(node)[0], node.end_lineno or node.lineno, getattr(node, "body", None)
        header = draft.lines[first - 1 : max(body[0].lineno - 1, first) if body else last]
        header = [line for line in header if not line.lstrip().startswith("#")]
        above = draft.lines[first - 2] if first > 1 and draft.lines[first - 2].lstrip().startswith("#") else ""
        if any(_SKIP.search(line) for line in (above, *header)):
            skipped.update(range(first, last + 1))
    return skipped
