from __future__ import annotations

import ast

from rewriter.analysis.contracts import FACTORIES, SIZE_ARGUMENTS
from rewriter.analysis.host_reads import is_of_tensor
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import ARRAYS, UNSURE
from rewriter.engine.code import Replace, call, literal
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.spellings import named_arguments, variables_in

_DIVISIONS = ("torch.div", "torch.divide", "torch.floor_divide")
_MODES = ("floor", "trunc")
_WHOLE = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)


@rule(
    Stage.GUARD,
    ("compile", "jax"),
    fixes=[
        Example('pairs = torch.div(x.shape[1], 2, rounding_mode="trunc")\nreturn x.view(-1, pairs, 2).sum(1)'),
        Example("pairs: torch.Tensor = torch.floor_divide(x.size(1), 2)\nreturn torch.reshape(x, (-1, pairs, 2))"),
        Example('return x[:, : torch.divide(input=x.shape[1], other=2, rounding_mode="floor")] + 1'),
    ],
    leaves=[Example('pairs = torch.div(x.shape[1], 2, rounding_mode="trunc")\nreturn x * pairs.float()')],
)
def size_quotient(subject: Subject) -> Outcomes:
    """`torch.div` of two sizes gives a number while tracing, since its tensor would seem to depend on data."""
    for node in subject.find(ast.Call, guarded=True):
        if (site := subject.facts.calls.get(node)) is None or site.name not in _DIVISIONS:
            continue
        operands = named_arguments(site, "input", "other")
        mode = operands.pop("rounding_mode", None)
        is_floor = site.name == "torch.floor_divide"
        if list(operands) != ["input", "other"] or not (is_floor or any(is_constant(mode, m) for m in _MODES)):
            continue
        left, right = operands.values()
        is_size = not subject.value(left).may_be(ARRAYS | UNSURE) and not subject.value(right).may_be(ARRAYS)
        if is_size and _acts_as_number(subject, node):
            code = call("{rt}.divide_sizes", left, right, mode or literal("floor"))
            yield Edit(node, "A size is computed as a tensor.", [Replace(node, code)])


def _acts_as_number(subject: Subject, node: ast.AST, seen: tuple[str, ...] = ()) -> bool:
    """Return whether the value goes only into whole-number arithmetic, and from there into tensor operations."""
    match parent := subject.parent(node):
        case ast.BinOp(op=operator):
            return isinstance(operator, _WHOLE) and _acts_as_number(subject, parent, seen)
        case ast.Tuple() | ast.List() | ast.keyword():
            return _acts_as_number(subject, parent, seen)
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            reads = [read for read in variables_in([subject.node], ast.Load) if read.id == name]
            return name in seen or all(_acts_as_number(subject, read, (*seen, name)) for read in reads)
        case ast.Call() if parent in subject.facts.calls:
            site = subject.facts.calls[parent]
            is_input = site.operation not in FACTORIES and (not parent.args or node is parent.args[0])
            return is_of_tensor(site) and (not site.name or (site.operation in SIZE_ARGUMENTS and not is_input))
    return isinstance(parent, ast.Slice)
