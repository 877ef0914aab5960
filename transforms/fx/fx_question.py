from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis import fx_proxies
from rewriter.analysis.facts import CallSite
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.fx.symbolic import FX, Symbolic, helper_name

NOTE = "The example inputs give the answer. The graph checks it, and rejects inputs that would give another."
_LAYER = "self.layer = nn.Linear(4, 4)"


@rule(
    Stage.WORKAROUND,
    FX,
    fixes=[
        Example("if self.layer.weight.dtype == torch.float32:\n    x = self.layer(x)\nreturn x", _LAYER),
        Example("for row in range(self.layer.weight.shape[0]):\n    x = x + self.layer.weight[row]\nreturn x", _LAYER),
    ],
    leaves=[Example("for _ in range(2):\n    x = self.layer(x)\nreturn x", _LAYER)],
)
def fx_question(subject: Subject) -> Outcomes:
    """Where Python itself needs a size, a rank or a dtype, an fx graph is built for one answer, and checks it.

    The answer comes from the example inputs. An argument that is no tensor, and is traced as one, gets an error that
    names it.
    """
    symbolic = Symbolic.of(subject)
    for node in _asked_for_truth(subject):
        if symbolic.test(node):
            reason = "Python asks torch.fx for the truth of a value that it only records."
            yield Edit(node, reason, [Replace(node, call("{rt}.fx_bool", node))], NOTE)
    for helper, nodes in (("fx_value", _asked_for_value), ("fx_known", _handed_on)):
        for node in nodes(subject, symbolic):
            reason = "Python asks torch.fx for a value that it only records."
            yield Edit(node, reason, [Replace(node, call(f"{{rt}}.{helper}", node))], NOTE)


def _asked_for_truth(subject: Subject) -> Iterator[ast.expr]:
    pending = [node.test for node in subject.find(ast.If, ast.IfExp, ast.While, ast.Assert)]
    pending += [node.operand for node in subject.find(ast.UnaryOp) if isinstance(node.op, ast.Not)]
    for node in subject.find(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp):
        pending += [test for loop in node.generators for test in loop.ifs]
        caller = subject.facts.external(getattr(subject.parent(node), "func", node))
        pending += [node.elt] if caller in ("builtins.any", "builtins.all") else []  # type: ignore[union-attr]
    while pending:
        test = pending.pop()
        if isinstance(test, ast.BoolOp):
            pending += test.values
        elif not isinstance(getattr(test, "op", None), ast.Not) and test in subject.facts.excluded:
            yield test


def _asked_for_value(subject: Subject, symbolic: Symbolic) -> Iterator[ast.expr]:
    for logic in subject.find(ast.BoolOp):
        yield from filter(symbolic.test, logic.values[:-1])
    for compare in subject.find(ast.Compare):
        operands = [compare.left, *compare.comparators]
        if isinstance(compare.ops[0], (ast.Is, ast.IsNot)) and not any(isinstance(o, ast.Constant) for o in operands):
            yield from filter(symbolic.trait, operands)
    for product in (node for node in subject.find(ast.BinOp) if isinstance(node.op, ast.Mult)):
        for items, count in ((product.left, product.right), (product.right, product.left)):
            if isinstance(items, (ast.List, ast.Tuple)) and symbolic.number(count):
                yield count
    for site, arguments in _calls(subject):
        if site.name == "builtins.range":
            yield from (a for a in arguments if symbolic.size(a) and not subject.value(a).may_be(ARRAYS))
        elif site.name.startswith(fx_proxies.TAKE_PYTHON_VALUES):
            yield from filter(symbolic.number, arguments)


def _calls(subject: Subject) -> Iterator[tuple[CallSite, list[ast.expr]]]:
    for node in (node for node in subject.find(ast.Call) if node in subject.facts.calls):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)]
        yield subject.facts.calls[node], [argument for argument in arguments if not isinstance(argument, ast.Starred)]


def _handed_on(subject: Subject, symbolic: Symbolic) -> Iterator[ast.expr]:
    """Ranks, tests of dtypes and names of devices, on their way to code that takes them for Python values."""
    for attribute in subject.find(ast.Attribute):
        if attribute.attr == "type" and symbolic.trait(attribute.value) and not helper_name(subject.parent(attribute)):
            yield attribute
    leaving = [node.value for node in subject.find(ast.Return) if node.value is not None]
    leaving += [
        node for site, arguments in _calls(subject) if site.node in subject.facts.callees for node in arguments
    ]
    for node in leaving:
        is_rank = getattr(getattr(node, "func", node), "attr", "") in fx_proxies.RANKS
        if (
            (is_rank or isinstance(node, ast.Compare))
            and subject.value(node).only(Kind.STATIC)
            and symbolic.number(node)
        ):
            yield node
