from __future__ import annotations

import ast

from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, call, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS

_SAMPLERS = ("torch.rand", "torch.randn", "torch.randint")
_NOISE = "def noise(shape, generator=None):\n    return torch.randn(shape, generator=generator)"


@rule(
    Stage.WORKAROUND,
    TORCH_COMPILERS,
    fixes=[Example("return x + noise(x.shape) * 0", outside=_NOISE)],
    leaves=[
        Example("return x + torch.randn(x.shape) * 0"),
        Example("return x + torch.randn(4, generator=None) * 0"),
    ],
)
def default_generator(subject: Subject) -> Outcomes:
    """A sampler gets no `generator` where that is `None`: with the argument, torch takes no dynamic size."""
    for node in subject.find(ast.Call):
        keywords = {keyword.arg or "**": keyword.value for keyword in node.keywords}
        generator = keywords.pop("generator", None)
        if generator is None or "**" in keywords or subject.facts.external(node.func) not in _SAMPLERS:
            continue
        sizes = [*node.args, *([keywords["size"]] if "size" in keywords else [])]
        if not any(isinstance(part, ast.Name) for size in sizes for part in ast.walk(size)):
            continue
        without = call(node.func, *node.args, **keywords)
        if isinstance(generator, ast.Constant):
            code = without
        elif _is_optional(subject, node, generator):
            code = expression(
                "{bare} if {generator} is None else {node}", bare=without, generator=generator, node=node
            )
        else:
            continue
        yield Edit(node, "With a `generator` of `None`, the sampler takes no dynamic size.", [Replace(node, code)])


def _is_optional(subject: Subject, node: ast.Call, generator: ast.expr) -> bool:
    """Whether the generator is a variable or an attribute that may be `None`, and that nothing above has tested."""
    tests = [outer.test for outer in subject.ancestors(node) if isinstance(outer, ast.If | ast.IfExp)]
    name = ast.unparse(generator)
    if not isinstance(generator, ast.Name | ast.Attribute) or any(
        f"{name} is " in ast.unparse(test) for test in tests
    ):
        return False
    return subject.value(generator).may_be(Kind.NONE | Kind.INPUT)
