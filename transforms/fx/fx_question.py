from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.analysis import fx_proxies
from rewriter.analysis.facts import CallSite
from rewriter.analysis.syntax import attribute_of, callee_of
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import is_identity_test, negated
from rewriter.transforms.fx.symbolic import FX, Symbolic, call_sites, helper_name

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
    """Where Python needs a size, a rank or a dtype, the fx graph is specialised to one value, and checks it.

    The value comes from the example inputs. An argument that is no tensor, and is traced as one, gets an error that
    names it.
    """
    symbolic = Symbolic.of(subject)
    for node in _asked_for_truth(subject):
        if symbolic.may_fail_as_test(node):
            reason = "Python asks torch.fx for the truth of a value that it only records."
            yield Edit(node, reason, [Replace(node, call("{rt}.fx_bool", node))], NOTE)
    for helper, nodes in (("fx_value", _asked_for_value), ("fx_known", _passed_to_python)):
        for node in nodes(subject, symbolic):
            reason = "Python asks torch.fx for a value that it only records."
            yield Edit(node, reason, [Replace(node, call(f"{{rt}}.{helper}", node))], NOTE)


def _asked_for_truth(subject: Subject) -> Iterator[ast.expr]:
    pending = [node.test for node in subject.find(ast.If, ast.IfExp, ast.While, ast.Assert)]
    pending += [node.operand for node in subject.find(ast.UnaryOp) if isinstance(node.op, ast.Not)]
    for node in subject.find(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp):
        pending += [test for loop in node.generators for test in loop.ifs]
        parent = subject.parent(node)
        if isinstance(parent, ast.Call) and not isinstance(node, ast.DictComp):
            if subject.facts.external(parent.func) in ("builtins.any", "builtins.all"):
                pending.append(node.elt)
    while pending:
        test = pending.pop()
        if isinstance(test, ast.BoolOp):
            pending += test.values
        elif not negated(test) and test in subject.facts.excluded:
            yield test


def _asked_for_value(subject: Subject, symbolic: Symbolic) -> Iterator[ast.expr]:
    for logic in subject.find(ast.BoolOp):
        yield from filter(symbolic.may_fail_as_test, logic.values[:-1])
    for compare in subject.find(ast.Compare):
        operands = [compare.left, *compare.comparators]
        if is_identity_test(compare) and not any(isinstance(o, ast.Constant) for o in operands):
            yield from filter(symbolic.is_metadata, operands)
    for product in (node for node in subject.find(ast.BinOp) if isinstance(node.op, ast.Mult)):
        for items, count in ((product.left, product.right), (product.right, product.left)):
            if isinstance(items, (ast.List, ast.Tuple)) and symbolic.may_be_number(count):
                yield count
    for site, arguments in _calls(subject):
        if site.name == "builtins.range":
            yield from (a for a in arguments if symbolic.may_be_size(a) and not subject.value(a).may_be(ARRAYS))
        elif site.name.startswith(fx_proxies.TAKE_PYTHON_VALUES):
            yield from filter(symbolic.may_be_number, arguments)


def _calls(subject: Subject) -> Iterator[tuple[CallSite, list[ast.expr]]]:
    for site in call_sites(subject):
        arguments = [*site.node.args, *(keyword.value for keyword in site.node.keywords if keyword.arg)]
        yield site, [argument for argument in arguments if not isinstance(argument, ast.Starred)]


def _passed_to_python(subject: Subject, symbolic: Symbolic) -> Iterator[ast.expr]:
    """Yield ranks, tests of dtypes and names of devices, on their way to code that takes them for Python values."""
    for attribute in subject.find(ast.Attribute):
        if (
            attribute.attr == "type"
            and symbolic.is_metadata(attribute.value)
            and not helper_name(subject.parent(attribute))
        ):
            yield attribute
    leaving = [node.value for node in subject.find(ast.Return) if node.value is not None]
    leaving += [
        node for site, arguments in _calls(subject) if site.node in subject.facts.callees for node in arguments
    ]
    for node in leaving:
        is_metadata = attribute_of(callee_of(node)) in fx_proxies.RANKS or isinstance(node, ast.Compare)
        if is_metadata and subject.value(node).only(Kind.STATIC) and symbolic.may_be_number(node):
            yield node
