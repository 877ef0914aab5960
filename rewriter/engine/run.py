"""Applies the rules to one function, round by round, until none has an edit left."""

from __future__ import annotations

import ast
import collections
import dataclasses
import difflib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from rewriter.analysis.confidence import Certainty
from rewriter.analysis.contracts import GUARDS, SCRIPTERS
from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import assigned_names, local_names
from rewriter.analysis.optionals import deciding_places
from rewriter.analysis.program import Program, Unit
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.formatting import formatted
from rewriter.engine.options import Options
from rewriter.engine.rule import Edit, Outcomes, Refusal, Rule, Stage
from rewriter.engine.subject import Subject
from rewriter.findings import Finding, Status, Tier
from rewriter.runtime.names import is_emulated
from rewriter.sources.module import CARRIED_MODULE, SourceModule
from rewriter.tracers import EVERY_TRACER

MAX_ROUNDS = 400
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


@dataclasses.dataclass(frozen=True)
class _Rendered:
    edit: Edit | None
    """`None` where the splices only give statements lines of their own, so that the edit can be made next round."""
    splices: list[Splice]
    setup: list[str]
    tier: Tier


@functools.lru_cache(maxsize=64)
def runtime_alias(module: SourceModule) -> str:
    """The name under which rewritten code in `module` refers to the runtime."""
    imported = [a for a, name in module.imports.items() if name == "rewriter.runtime" or name.endswith(CARRIED_MODULE)]
    options = itertools.chain(imported, ["rt", "trace_rt"], (f"trace_rt_{n}" for n in itertools.count(2)))
    return next(name for name in options if name in imported or not re.search(rf"\b{name}\b", module.text))


class Run:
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
        """Without the emulator, a test for `None` is plain Python, and a guard need only cover the wanted tracers."""
        has_guard = self.options.is_torch_only and any(site.name in GUARDS for site in facts.calls.values())
        if self.program.emulates or not (has_guard or any(map(deciding_places, facts.values.values()))):
            return facts
        return self.program.analyse_again(self.unit, self.original.node, None)

    def outcome(self) -> Outcome:
        unit = self.unit
        if unit.facts is None or not self.rules:
            failures = [
                self._failure(
                    f"The function was not analysed: {unit.failure}.", "Please report this, unless splitting it helps."
                )
            ] * bool(unit.failure)
            return Outcome(unit, self.original, unit.facts, tuple(failures))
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
        """A fault in a rule costs this function, and no more."""
        if os.environ.get("REWRITER_DEBUG"):
            raise error
        reason = f"The rewriter failed on this function ({type(error).__name__}: {error})."
        return self._failure(reason, "Please report this, with the function's source.")

    def survey(self) -> list[Finding]:
        if self.unit.facts is None:
            return list(self.outcome().findings)
        subject = self._subject(self.original, self._first_facts(self.unit.facts))
        try:
            answers = [(rule, answer) for rule in self.rules if rule.blocks for answer in rule.run(subject)]
        except Exception as error:
            return [self._crash(error)]
        # Rules come in the order in which they run, so the first to speak of a line is the one that would take it on.
        by_line: dict[int, Finding] = {}
        certainty = Certainty(
            subject.facts, self.options.target in ("export", "onnx", "fx") or bool(self.options.only)
        )
        edited = {a.at for _, a in answers if isinstance(a, Edit)}
        for rule, answer in answers:
            is_taken = rule.stage is Stage.REPORT and answer.at in edited and answer.blocks is None
            if answer.reason and not is_taken and certainty.blocks(answer.at):
                is_safe = isinstance(answer, Edit) and (self.options.unsafe or not answer.assumes)
                status: Status = "fixed" if is_safe else "unsafe" if isinstance(answer, Edit) else "refused"
                finding = self._finding(subject, rule, answer, status)
                if self.options.tracers.intersection(finding.blocks):
                    by_line.setdefault(finding.line, finding)
        found = [finding for line, finding in sorted(by_line.items()) if line not in self.skipped]
        if found and _is_scripted(self.unit):
            advice = "TorchScript compiles this function, and cannot call the helpers. Remove its decorator."
            return [dataclasses.replace(finding, status="refused", advice=advice, note="") for finding in found]
        return found

    def _failure(self, reason: str, advice: str) -> Finding:
        source = self.unit.source
        place = (source.module.path, source.node.lineno, source.node.col_offset, source.qualname)
        return Finding("internal", *place, "refused", reason, advice, blocks=EVERY_TRACER)

    def _subject(self, draft: Draft, facts: Facts) -> Subject:
        return Subject(self.program, self.unit, draft, facts, self.options, self.stuck)

    def _analysed(self, draft: Draft) -> Facts:
        return self.program.analyse_again(self.unit, draft.node, draft.origins or [])

    def _attempt(self, facts: Facts) -> Outcome | None:
        """`None` if some edits have to be taken back, and the attempt made again."""
        draft, fixed = self.original, []
        setup: dict[str, None] = {}
        prepared: dict[Finding, set[int]] = {}
        done: set[tuple[str, int]] = set()
        for _ in range(MAX_ROUNDS):
            subject = self._subject(draft, facts)
            rule, edits, left = self._next_edits(subject, done)
            if rule is None:
                break
            splices, made, statements = _compatible(edits)
            for edit, tier in made:
                fixed.append(dataclasses.replace(self._finding(subject, rule, edit, "fixed"), tier=tier))
                for node in edit.prepares:
                    lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
                    prepared.setdefault(fixed[-1], set()).update(map(draft.origin, lines))
                done |= set() if edit.changes else {(rule.name, fixed[-1].line)}
            setup |= dict.fromkeys(statements)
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
        findings = _distinct(fixed, [*self.kept.values(), *left])
        diff = diff_between(self.unit, draft, list(setup)) if fixed else ""
        findings = [dataclasses.replace(f, diff=diff) if f.status == "fixed" else f for f in findings if f.reason]
        is_blocked = any(self.options.tracers.intersection(f.blocks) for f in (*self.kept.values(), *blockers))
        return Outcome(self.unit, draft, facts, tuple(findings), tuple(setup), is_blocked)

    def _next_edits(
        self, subject: Subject, done: set[tuple[str, int]]
    ) -> tuple[Rule | None, list[_Rendered], list[Finding]]:
        """The edits of the first rule that has any. If none has, all that is left to report."""
        left = []
        for rule in self.rules:
            edits = []
            for answer in self._answers(rule, subject):
                line = subject.place(answer.at)[1]
                stands_alone = rule.stage is Stage.GUARD and isinstance(answer, Edit) and not answer.prepares
                if line in self.skipped or (line in self.kept and not stands_alone) or (rule.name, line) in done:
                    continue
                if isinstance(answer, Refusal) or (answer.assumes and not self.options.unsafe):
                    status: Status = "unsafe" if isinstance(answer, Edit) else "refused"
                    left.append(self._finding(subject, rule, answer, status))
                    if isinstance(answer, Refusal) and answer.is_final:
                        self.final.add(left[-1])
                elif (rendered := self._within_reach(subject, rule, answer)) is not None:
                    edits.append(rendered)
                elif rule.blocks:
                    blocks = answer.blocks or None
                    left.append(
                        self._finding(
                            subject, rule, Refusal(answer.at, answer.reason, NEEDS_EMULATOR, blocks), "refused"
                        )
                    )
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

    def _within_reach(self, subject: Subject, rule: Rule, edit: Edit) -> _Rendered | None:
        """`None` if the edit needs the emulator, and this attempt does without."""
        if self.program.emulates:
            return self._rendered(subject, edit)
        rendered = None if rule.attempt == "emulated" else self._rendered(subject, edit)
        is_out_of_reach = rendered is None or rendered.tier == "emulated" or _lacks_torch(subject, rendered)
        return None if is_out_of_reach else rendered

    def _rendered(self, subject: Subject, edit: Edit) -> _Rendered:
        from rewriter.engine.render import Crowded, Renderer  # libcst is slow to import, and many runs edit nothing.

        renderer, draft = Renderer(subject.draft, self.runtime), subject.draft
        try:
            splices = [renderer.splice(change) for change in edit.changes]
        except Crowded as crowded:
            return _Rendered(None, crowded.splices, [], "plain")
        setup = [renderer.block_text(code, "") for code in edit.setup]
        old = self._helpers_in(draft.text_between(splice.start, splice.end) for splice in splices)
        new = self._helpers_in([*setup, *(splice.text for splice in splices)])
        # Code that an earlier pass has emulated may rest on the helper that an edit takes out.
        changed = (new - old) + (old - new)
        tier: Tier = "emulated" if any(map(is_emulated, changed)) else "helper" if new - old else "plain"
        origin = subject.place(edit.at)[1]
        return _Rendered(edit, [dataclasses.replace(splice, origin=origin) for splice in splices], setup, tier)

    def _helpers_in(self, texts: Iterable[str]) -> collections.Counter[str]:
        return collections.Counter(re.findall(rf"(?<![\w.]){self.runtime}\.(\w+)", "\n".join(texts)))

    def _finding(self, subject: Subject, rule: Rule, answer: Edit | Refusal, status: Status) -> Finding:
        path, line = subject.place(answer.at)
        text = subject.unit.source.module.lines[line - 1]
        same = subject.draft.lines[answer.at.lineno - 1] == text  # type: ignore[attr-defined]
        column = subject.draft.start_of(answer.at)[1] if same else len(text) - len(text.lstrip())
        blocks = rule.blocks if answer.blocks is None else answer.blocks
        is_stated = isinstance(answer, Refusal) and answer.blocks is not None
        blocks = tuple(t for t in blocks if is_stated or t not in subject.facts.excluded.get(answer.at, ()))
        if isinstance(answer, Refusal):
            # Where only a guess said that this is a tensor, the refusal still takes edits back, but is not reported.
            is_guess = getattr(answer.at, "test", answer.at) in subject.facts.guesses
            reason, advice, note = "" if is_guess else answer.reason, answer.advice, ""
        else:
            assumption = f"The rewrite assumes that {answer.assumes}." if answer.assumes else ""
            advice = f"{assumption} If that holds, ask for unsafe rewrites." if status == "unsafe" else ""
            reason, note = answer.reason, f"{assumption} {answer.note}".strip() if status == "fixed" else ""
        return Finding(rule.name, path, line, column, self.unit.source.qualname, status, reason, advice, note, blocks)


def diff_between(unit: Unit, draft: Draft, setup: Sequence[str]) -> str:
    """Return a unified diff from the function's original text to `draft`, and what `__init__` gains."""
    original = Draft.of(unit.source)
    path, shift = unit.source.module.path, original.first - 1
    lines = difflib.unified_diff(original.own_lines, draft.own_lines, path, path, lineterm="")
    shifted = [re.sub(r"(?<= [-+])\d+", lambda m: str(int(m[0]) + shift), x) if x[:2] == "@@" else x for x in lines]
    added = ["@@ at the end of __init__ @@", *(f"+{line}" for text in setup for line in text.split("\n"))]
    return "\n".join([*(shifted or [f"--- {path}", f"+++ {path}"]), *(added if setup else [])]) + "\n"


def _lacks_torch(subject: Subject, rendered: _Rendered) -> bool:
    """Return whether the new code names `torch` where the function has yet to import it for itself."""
    if "torch" not in local_names(subject.node):
        return False
    imports = [
        node for node in subject.node.body if isinstance(node, ast.Import) and "torch" in assigned_names([node])
    ]
    return any(
        "torch." in splice.text and not any(node.lineno < splice.start[0] for node in imports)
        for splice in rendered.splices
    )


def _compatible(edits: list[_Rendered]) -> tuple[list[Splice], list[tuple[Edit, Tier]], list[str]]:
    """The splices, edits and setups of those edits that do not overlap. The others are made in a later round."""
    splices: list[Splice] = []
    made, setup = [], []
    for rendered in edits:
        if rendered.edit is None:
            return rendered.splices, [], []
        if not any(a.start <= b.end and b.start <= a.end for a in rendered.splices for b in splices):
            splices += rendered.splices
            made.append((rendered.edit, rendered.tier))
            setup += rendered.setup
    return splices, made, setup


def _is_scripted(unit: Unit) -> bool:
    """Whether TorchScript compiles the function on import: for its own decorator, or for that of a caller."""
    seen, pending = {unit}, [unit]
    while pending:
        source = (current := pending.pop()).source
        if any(source.module.dotted(decorator) in SCRIPTERS for decorator in source.node.decorator_list):
            return True
        pending += [caller for caller in current.callers if caller not in seen]
        seen.update(current.callers)
    return False


def skipped_lines(draft: Draft) -> set[int]:
    """A `# rewriter: skip` comment covers the statement on whose first lines, or just above which, it stands."""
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


def _distinct(fixed: list[Finding], left: list[Finding]) -> list[Finding]:
    """Each edit once, and one reason for each line that is left."""
    edits = {(finding.rule, finding.line): finding for finding in fixed[::-1]}
    reasons = {finding.line: finding for finding in sorted(left, key=lambda finding: not finding.blocks)[::-1]}
    return sorted([*list(edits.values())[::-1], *reasons.values()], key=lambda finding: finding.line)
