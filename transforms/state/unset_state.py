from __future__ import annotations

from rewriter.analysis.state import modules_of, state_of
from rewriter.analysis.unset_state import unseen_absence
from rewriter.analysis.values import Kind
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS

_KEEP = "\nself.last = x.detach()\nreturn y"


@rule(
    Stage.REPORT,
    ("export",),
    instead_of=("forward-state",),
    refuses=[Example("last = self.last\ny = x if last is None else x + last" + _KEEP, "self.last = None")],
    leaves=[Example("y = x if self.last is None else x + self.last" + _KEEP, "self.last = None")],
)
def unset_state(subject: Subject) -> Outcomes:
    """Reports state that starts missing or `None`, where an exported program cannot tell if it has been set.

    Such a program would take each call for the first.
    """
    if subject.options.state == "fresh":
        return
    program, original = subject.program, subject.unit.facts
    resets = {s.name for s in original.stores.values() if s.decided and s.value.only(Kind.NONE)} if original else set()
    reported = set()
    for store in subject.facts.stores.values():
        modules = modules_of(subject.facts, store.owner)
        if store.name in reported or store.name not in state_of(program, modules).carried:
            continue
        reported.add(store.name)
        if unseen_absence(program, modules, (store.name,)):
            is_missing = any(program.resolver.attribute(module, store.name) is None for module in modules)
            reason = f"`{store.name}` starts unset, and a traced model would take each call for the first."
            advice = "Test it with `is None` where it is read, or give it a first value."
            yield Refusal(store.node, reason, advice, ("compile", "export") if is_missing else ("export",))
        elif store.name in resets:
            reason = f"Tensor values decide whether `{store.name}` is set to `None`."
            yield Refusal(store.node, reason, "Reset it to a tensor.", DEFAULT_TRACERS)
