from __future__ import annotations

import ast

from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, expression
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.spellings import keywords_of, variables_in, without_keyword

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
    """`generator=None` is left out of a call such as `torch.randn`, which takes no dynamic size with it."""
    for node in subject.find(ast.Call):
        keywords = keywords_of(node)
        generator = keywords.get("generator")
        if generator is None or "**" in keywords or subject.facts.external(node.func) not in _SAMPLERS:
            continue
        if not variables_in([*node.args, keywords["size"]] if "size" in keywords else node.args):
            continue
        code = without_keyword(node, "generator")
        if _is_optional(subject, node, generator):
            code = expression("{bare} if {generator} is None else {node}", bare=code, generator=generator, node=node)
        elif not isinstance(generator, ast.Constant):
            continue
        yield Edit(node, "With a `generator` of `None`, the sampler takes no dynamic size.", [Replace(node, code)])


def _is_optional(subject: Subject, node: ast.Call, generator: ast.expr) -> bool:
    """Return whether the generator is a variable or an attribute that may be `None`, and is not yet tested."""
    tests = [outer.test for outer in subject.ancestors(node) if isinstance(outer, ast.If | ast.IfExp)]
    is_tested = any(f"{ast.unparse(generator)} is " in ast.unparse(test) for test in tests)
    may_be_none = subject.value(generator).may_be(Kind.NONE | Kind.INPUT)
    return isinstance(generator, ast.Name | ast.Attribute) and may_be_none and not is_tested
