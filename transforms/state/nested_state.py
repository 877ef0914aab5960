from __future__ import annotations

from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DROPPING_STATE
from rewriter.transforms.state.entries import kept_here

_COUNTING = "def count(x, calls=[0]):\n    calls[0] += 1\n    return x * calls[0]"


@rule(
    Stage.REPORT,
    DROPPING_STATE,
    refuses=[
        Example("self.counts['calls'] += 1\nreturn x * self.counts['calls']", "self.counts = {'calls': 0}"),
        Example("self.sums[0] = self.sums[0] + x.sum()\nreturn x + self.sums[0]", "self.sums = [0.0]"),
        Example("y = x + self.kept['x']\nself.kept['x'] = x.detach()\nreturn y", "self.kept = {'x': 0}"),
        Example("self.past.append(x.detach())\nreturn sum(self.past)", "self.past = []"),
        Example("COUNTS['calls'] += 1\nreturn x * COUNTS['calls']", outside="COUNTS = {'calls': 0}"),
        Example("return count(x)", outside=_COUNTING),
    ],
    leaves=[
        Example("return count(x, [0])", outside=_COUNTING),
        Example("self.seen.append(x.detach())\nreturn x", "self.seen = []"),
        Example("self.parts.clear()\nself.parts.append(x)\nreturn sum(self.parts)", "self.parts = []"),
        Example("counts = {'calls': 0}\ncounts['calls'] += 1\nreturn x * counts['calls']"),
        Example("self.total[0] += 1\nreturn x + self.total", 'self.register_buffer("total", torch.zeros(4))'),
    ],
)
def nested_state(subject: Subject) -> Outcomes:
    """Reports a list or a dictionary that builds up from call to call, and that the call reads.

    An exported program would silently start from the same contents each time.
    """
    for node, path in kept_here(subject, is_container=True):
        yield Refusal(node, f"`{path}` builds up from call to call, which export drops.", "Keep it in buffers.")
