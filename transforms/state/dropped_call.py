from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import is_torch_layer
from rewriter.analysis.facts import CallSite
from rewriter.analysis.references import Instance
from rewriter.analysis.state import is_lasting
from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import DEFAULT_TRACERS


@rule(
    Stage.REPORT,
    DEFAULT_TRACERS,
    refuses=[
        Example("torch.manual_seed(0)\nreturn x + torch.randn(4)"),
        Example("with torch.random.fork_rng():\n    noise = torch.randn(4)\nreturn x + noise + torch.randn(4)"),
        Example("return x + torch.randn(4, generator=torch.Generator().manual_seed(0))"),
        Example(
            "self.act.register_forward_hook(lambda *call: call[2] + 1)\nreturn self.act(x)", "self.act = nn.Tanh()"
        ),
        Example("self.layers.append(nn.Tanh())\nreturn self.layers(x)", "self.layers = nn.Sequential()"),
    ],
    leaves=[Example("parts = [x]\nparts.append(x)\nreturn sum(parts)")],
)
def dropped_call(subject: Subject) -> Outcomes:
    """Reports calls whose effect no graph holds: seeding a generator, and adding a hook or a layer on every call.

    A tracer makes such a call once, while it traces.
    """
    for site in (subject.facts.calls[node] for node in subject.find(ast.Call) if node in subject.facts.calls):
        callee = ast.unparse(site.node.func)
        if site.operation in contracts.SEEDING and (site.name.startswith("torch.") or site.operation == "manual_seed"):
            reason = f"A graph does not hold `{callee}`, so it draws other random numbers."
            yield Refusal(site.node, reason, "Seed outside the model, or pass the random numbers in.")
        elif _adds_to_module(subject, site):
            yield Refusal(site.node, f"Each call changes the model through `{callee}`.", "Do that in `__init__`.")


def _adds_to_module(subject: Subject, site: CallSite) -> bool:
    statement, method = subject.parent(site.node), site.node.func
    if site.operation not in contracts.MODULE_ADDITIONS or site.receiver is None or subject.node.name != "forward":
        return False
    targets = site.receiver.references
    is_module = any(is_torch_layer(r) or (isinstance(r, Instance) and r.is_module) for r in targets)
    is_always = isinstance(statement, ast.Expr) and statement in subject.node.body
    return is_module and is_always and isinstance(method, ast.Attribute) and is_lasting(subject.facts, method.value)
