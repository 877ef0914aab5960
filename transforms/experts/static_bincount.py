from __future__ import annotations

import ast
import contextlib
from typing import Any

from rewriter.analysis.liveness import assigned_names, in_scope
from rewriter.analysis.readers import is_of_tensor
from rewriter.engine.code import Change, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.experts.known import ZERO, MayMatter
from rewriter.transforms.experts.no_rows import NoRows
from rewriter.transforms.guards.traced import in_place_of, stands_alone
from rewriter.transforms.sizes.origins import is_layer_list, loop_variables, operation_of, sole_loop_over

_EXPERTS = "self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"
_SORTED = "ids, order = x.argmax(-1).sort()\nrows, pieces, start = x[order], [], 0\n"
_RUNS = "for expert, n in zip(self.experts, ids.bincount().tolist()):\n"
_COUNTED = "{ids}.new_zeros({size}).index_add(0, {ids}, torch.ones_like({ids}))"
NOTE = "A traced model rejects an id that is not below that length."


@rule(
    Stage.RESPELL,
    ("compile", "export", "onnx"),
    attempt="plain",
    instead_of=("data-shape",),
    fixes=[
        Example("return x * sum(n * n for n in torch.bincount(x.argmax(-1), minlength=4).tolist())"),
        Example(
            _SORTED + _RUNS + "    pieces.append(expert(rows[start : start + n]))\n    start += n\n"
            "return torch.cat(pieces)",
            _EXPERTS,
        ),
    ],
    leaves=[
        Example("return x * x.argmax(-1).bincount().max()"),
        Example(_SORTED + _RUNS + "    x = expert(x) + n\nreturn x", _EXPERTS),
    ],
)
def static_bincount(subject: Subject) -> Outcomes:
    """While tracing, `bincount` counts into a tensor of static length, with `index_add`.

    The length is `minlength`. Without that, the counts must be the sizes of the runs in a loop over layers, in which
    a count of 0 changes nothing. The length is then the number of layers.
    """
    for node in subject.find(ast.Call) if subject.is_torch_only else ():
        operation, arguments = operation_of(subject, node)
        lengths = [keyword.value for keyword in node.keywords if keyword.arg == "minlength"]
        if operation != "bincount" or len(arguments) != 1 + len(lengths):
            continue
        ids, size = arguments[0], lengths[0] if lengths else _number_of_layers(subject, node)
        is_static = size is not None and all(map(subject.traits.is_static, lengths))
        effects = subject.effects([ids])
        if is_static and is_of_tensor(subject.facts.calls[node]) and not (effects.writes or effects.draws):
            yield Edit(
                node, "Tensor values decide the length of `bincount`.", _counted(subject, node, ids, size), NOTE
            )


def _counted(subject: Subject, node: ast.Call, ids: ast.expr, size: Any) -> list[Change]:
    statement, tracing = subject.statement_of(node), subject.tracing
    as_long = expression("{ids}.long()", ids=ids)
    if not stands_alone(subject, node) or subject.effects([statement]).writes:
        counted = expression(_COUNTED, ids=as_long, size=size)
        code = expression("{counted} if {tracing} else {node}", counted=counted, tracing=tracing, node=node)
        return [Replace(node, code)]
    name = subject.fresh("ids")
    named, counted = statements("{name} = {ids}", name=name, ids=as_long), expression(_COUNTED, ids=name, size=size)
    return [in_place_of(subject, node, counted, tracing, [named])]


def _number_of_layers(subject: Subject, node: ast.Call) -> Any:
    """The length of the list of layers that the counts are for, if further counts of 0 change nothing."""
    if (found := sole_loop_over(subject, node)) is None:
        return None
    loop, count = found
    operation, _ = operation_of(subject, loop.iter)
    candidates = list(loop_variables(subject, loop).values()) if operation == "zip" else []
    if operation == "enumerate" and isinstance(loop.target, ast.Tuple) and len(loop.iter.args) == 1:  # type: ignore[attr-defined]
        index = ast.unparse(loop.target.elts[0])
        lookups = [inner for inner in in_scope(loop.body) if isinstance(inner, ast.Subscript)]
        candidates = [lookup.value for lookup in lookups if ast.unparse(lookup.slice) == index]
    layers = next((candidate for candidate in candidates if is_layer_list(subject, candidate)), None)
    if layers is None or loop.orelse or subject.live_after(loop).intersection(assigned_names([loop.target])):
        return None
    run = NoRows(subject, subject.facts, subject.live_after(loop.body[-1]))
    run.variables[count.id] = ZERO
    with contextlib.suppress(MayMatter):
        run.prove(loop.body)
        return expression("len({layers})", layers=layers)
    return None
