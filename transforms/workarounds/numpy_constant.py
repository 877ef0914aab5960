from __future__ import annotations

import ast

from rewriter.analysis import contracts
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject


@rule(
    Stage.WORKAROUND,
    ("compile",),
    fixes=[
        Example("return x * 2 if x.shape[1] % np.lcm(self.window, 4) else x", "self.window = 6"),
        Example("return x * 2 if x.shape[1] % lcm(*self.sizes) else x", "self.sizes = 6, 4", "from numpy import lcm"),
    ],
    leaves=[Example("return x / np.sqrt(self.window)", "self.window = 6")],
)
def numpy_constant(subject: Subject) -> Outcomes:
    """`np.lcm`, `np.gcd`, `np.ceil` and `np.floor` of settings give a Python number under `torch.compile`.

    Dynamo turns every NumPy call into tensor operations, so a size or a test that uses the result seems to depend on
    tensor values.
    """
    for node in subject.find(ast.Call):
        site = subject.facts.calls.get(node)
        if site is None or site.name not in contracts.NUMPY_COUNTING or site.keywords or not site.args:
            continue
        if all(value.only(Kind.STATIC) for value in site.args):
            code = call("{rt}.fold_constant", node.func, literal(site.operation), *node.args)
            yield Edit(node, f"torch.compile makes a tensor of NumPy's `{site.operation}`.", [Replace(node, code)])
