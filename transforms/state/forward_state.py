from __future__ import annotations

from rewriter.engine.rule import Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DROPPING_STATE
from rewriter.transforms.state.decorating import keep_state


@rule(
    Stage.STATE,
    DROPPING_STATE,
    speeds_up=("compile",),
    fixes=[
        Example(
            "self.average = 0.9 * self.average + 0.1 * x.detach().mean()\nreturn x - self.average",
            "self.average = torch.zeros(())",
        ),
        Example("self.calls += 1\nreturn x * self.calls", "self.calls = 0"),
    ],
    leaves=[
        Example("self.last_input = x\nreturn x + 1"),
        Example(
            "self.total.add_(x.detach().sum())\nreturn x + self.total",
            'self.register_buffer("total", torch.zeros(()))',
        ),
    ],
)
def forward_state(subject: Subject) -> Outcomes:
    """Attributes that `forward` writes for the next call are kept by an exported program too.

    torch.export silently drops such writes. The method gets a decorator that, during export only, keeps each attribute
    in a buffer. ONNX and jax keep no state: each of their calls starts from the state at the time of tracing, and the
    module is left as it was. A caller that reads such an attribute, or may run the method twice, is decorated too.
    For torch.compile alone, a number that will become a tensor does so at once, which spares a recompile.
    """
    return keep_state(subject)
