from __future__ import annotations

import ast

from rewriter.analysis.host_reads import is_of_tensor
from rewriter.analysis.values import ARRAYS, UNSURE
from rewriter.engine.code import Replace, call
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject

_WHOLE = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)


@rule(
    Stage.GUARD,
    ("compile", "jax"),
    fixes=[Example('pairs = torch.div(x.shape[1], 2, rounding_mode="trunc")\nreturn x.view(-1, pairs, 2).sum(1)')],
    leaves=[Example('pairs = torch.div(x.shape[1], 2, rounding_mode="trunc")\nreturn x * pairs.float()')],
)
def size_quotient(subject: Subject) -> Outcomes:
    """`torch.div` of two sizes gives a number while tracing, where its tensor would seem to depend on data."""
    for node in subject.find(ast.Call, guarded=True):
        match node:
            case ast.Call(function, [left, right], [ast.keyword("rounding_mode", ast.Constant(str()) as mode)]):
                is_size = not subject.value(left).may_be(ARRAYS | UNSURE) and not subject.value(right).may_be(ARRAYS)
                if subject.facts.external(function) == "torch.div" and is_size and _acts_as_number(subject, node):
                    code = call("{rt}.divide_sizes", left, right, mode)
                    yield Edit(node, "A size is computed as a tensor.", [Replace(node, code)])


def _acts_as_number(subject: Subject, node: ast.AST, seen: tuple[str, ...] = ()) -> bool:
    """Whether the value goes only into whole-number arithmetic, and from there into operations on tensors."""
    match parent := subject.parent(node):
        case ast.BinOp(op=operator):
            return isinstance(operator, _WHOLE) and _acts_as_number(subject, parent, seen)
        case ast.Tuple() | ast.List() | ast.keyword():
            return _acts_as_number(subject, parent, seen)
        case ast.Assign([ast.Name(name)]):
            reads = [n for n in ast.walk(subject.node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
            return name in seen or all(_acts_as_number(subject, n, (*seen, name)) for n in reads if n.id == name)
        case ast.Call() if parent in subject.facts.calls:
            site = subject.facts.calls[parent]
            return is_of_tensor(site) and not site.name
    return isinstance(parent, ast.Slice)
