from __future__ import annotations

import ast

from rewriter.analysis.syntax import attribute_of
from rewriter.engine.rule import Edit, Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX
from rewriter.transforms.state.decorating import keep_state


@rule(
    Stage.STATE,
    FX,
    refuses=[Example("self.calls += 1\nreturn x * self.calls", "self.calls = 0")],
    leaves=[Example("return x * self.gain", "self.gain = 2")],
)
def fx_state(subject: Subject) -> Outcomes:
    """Reports attributes that `forward` writes for the next call, which an fx graph would drop in silence.

    The method gets a decorator that stops torch.fx with an error, and does nothing in eager mode.
    """
    for answer in keep_state(subject):
        if isinstance(answer, Refusal):
            yield Refusal(answer.at, answer.reason.replace("export", "torch.fx"), answer.advice)
        elif answer.blocks is None:
            yield Edit(answer.at, "", answer.changes)
    for scope in (subject.node, *subject.find(ast.FunctionDef)):
        for decorator in (node for node in scope.decorator_list if isinstance(node, ast.Call) and node.args):
            if attribute_of(decorator.func) == "stateful":
                reason = f"An fx graph cannot keep {ast.unparse(decorator.args[0])} from one call to the next."
                yield Refusal(decorator, reason, "Keep it in a buffer, and change that in place.")
