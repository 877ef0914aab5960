from __future__ import annotations

import ast

from rewriter.analysis import fx_proxies
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, Symbolic, helper_name

_HELPERS = {name: helper for helper, name in fx_proxies.ALIASES.items()}


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("return x + 1 if isinstance(x, torch.Tensor) else x[0]"),
        Example('y = x * 2\nreturn y.logits if hasattr(y, "logits") else y'),
    ],
    leaves=[Example("return x + 1 if isinstance(self.gain, float) else x", "self.gain = 2.0")],
)
def fx_type_test(subject: Subject) -> Outcomes:
    """`isinstance` and `hasattr` on an fx proxy answer for the value that it stands for.

    A proxy is no `Tensor` and has every attribute, so torch.fx would take the wrong branch in silence.
    """
    symbolic = Symbolic.of(subject)
    for node in subject.find(ast.Call):
        name = subject.facts.external(node.func)
        if name not in _HELPERS or helper_name(node) or not node.args or node.keywords:
            continue
        if name == "builtins.getattr" and len(node.args) != 3:
            continue
        if name == "builtins.isinstance" and not any(_may_match(subject, part) for part in node.args[1:]):
            continue
        value = subject.value(node.args[0])
        # Objects such as configurations are asked for attributes all the time, and no input flows into those.
        is_open = value.may_be(UNSURE) and (value.fed or not name.endswith("attr"))
        may_be_proxy = symbolic.may_be_number(node.args[0]) or symbolic.may_be_sequence(node.args[0])
        if value.may_be(ARRAYS | Kind.SHAPE) or is_open or may_be_proxy:
            helper = expression(f"{{rt}}.{_HELPERS[name]}")
            yield Edit(node, "torch.fx would answer for the proxy itself.", [Replace(node.func, helper)])


def _may_match(subject: Subject, classes: ast.expr) -> bool:
    """Return whether what a proxy stands for can be an instance of `classes`. No class of the model's own is."""
    if isinstance(classes, (ast.Tuple, ast.BinOp)):
        return any(_may_match(subject, part) for part in ast.iter_child_nodes(classes) if isinstance(part, ast.expr))
    name = subject.facts.external(classes)
    return name.rpartition(".")[2] in fx_proxies.PROXIED_TYPES if name else not subject.value(classes).references
