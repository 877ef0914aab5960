from __future__ import annotations

import ast

from rewriter.analysis.contracts import CHECKS
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.arms import is_in_try
from rewriter.transforms.checks.raises import check_message, only_raises, traced_check
from rewriter.transforms.fx.symbolic import FX, Symbolic, call_sites

REASON = "torch.fx cannot evaluate a check of sizes, ranks or dtypes."
NOTE = "The graph makes the check, and raises an AssertionError."


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example('if x.dim() != 2 or x.shape[1] != 4:\n    raise ValueError("expected rows of 4")\nreturn x + 1'),
        Example('assert x.size(-1) % 2 == 0, "expected pairs"\nreturn x + 1'),
    ],
    leaves=[Example('if self.width < 1:\n    raise ValueError("no width")\nreturn x + 1', "self.width = 4")],
)
def fx_assertion(subject: Subject) -> Outcomes:
    """`assert` and `if ...: raise` on sizes, ranks and dtypes become assertions in an fx graph."""
    symbolic = Symbolic.of(subject)
    for node in subject.find(ast.If, ast.Assert):
        if (
            not symbolic.may_be_number(node.test)
            or not symbolic.may_fail_as_test(node.test)
            or is_in_try(subject, node)
        ):
            continue
        if isinstance(node, ast.Assert):
            must_hold, message = True, node.msg
        elif (raising := next((arm for arm in (node.body, node.orelse) if only_raises(arm)), None)) is not None:
            last = raising[-1]
            must_hold, message = raising is node.orelse, last.exc if isinstance(last, ast.Raise) else None
        else:
            continue
        text = check_message(message, node.test)
        checked = call("{rt}.fx_holds" if must_hold else "{rt}.fx_rejects", node.test, text)
        yield Edit(node, REASON, [Replace(node.test, checked)], NOTE)
    for site in call_sites(subject):
        position = CHECKS.get(site.name, len(site.args))
        if position < len(site.args) and "_assert" not in site.name and symbolic.may_be_size(site.node.args[position]):
            yield Edit(site.node, REASON, [traced_check(site.node, position)])
