"""Does one model compute what another does, in eager mode and under each tracer?

`plan` chooses the calls, `lockstep` runs them on both models, `tracing` replays them through each tracer in a
process of its own, and `reporting` shows the result.
"""

from rewriter.checker.entry import check
from rewriter.checker.results import CheckReport

__all__ = ["CheckReport", "check"]
