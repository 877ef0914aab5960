from __future__ import annotations

import ast
import contextlib
import itertools
from typing import Any

from rewriter.analysis.construction import can_set_up, initialisers_for
from rewriter.analysis.state import is_unseen
from rewriter.engine.code import Moved, call, chained, expression, literal, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.conditions import NoPlainForm
from rewriter.transforms.state.arms import beside_span, plain_guard, set_for_this_call
from rewriter.transforms.state.entries import NOT_SHARED
from rewriter.transforms.state.marks import HighWaterMark, find_mark
from rewriter.transforms.traced_forms import if_chain

_INIT = 'self.longest = 2\nself.register_buffer("rates", torch.arange(4.0), persistent=False)\nself.first = self.rates'
_UPDATE = """
length = (x > 0).sum(1).max() + 1
if length > self.longest:
    self.rates = {}
    self.longest = length
if length < 2 and self.longest > 2:
    self.rates = self.first
    self.longest = 2
return x * self.rates
"""
_SETUP = """\
if torch.empty(0).is_meta:  # Loading would leave a buffer uninitialized.
    {state} = torch.zeros(2, dtype=torch.long, device="cpu")
else:
    self.register_buffer({name}, torch.zeros(2, dtype=torch.long), persistent=False)"""
_LOAD = """\
{length}, {branch} = {state}.clone()  # The branch that set it last, or 0.
{length} = torch.where({branch} > 0, {length}, {own})"""
_SAVE = "{state}.copy_(torch.stack([{length}, {branch}]))"
_KEEPS_STATE = expression("torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export()")


@rule(
    Stage.OPTIONAL,
    attempt="plain",
    instead_of=("tensor-branch", "forward-state"),
    fixes=[Example(_UPDATE.format("torch.arange(4.0) / length"), _INIT)],
    leaves=[
        Example(_UPDATE.format("self.rates / length"), _INIT),
        Example(_UPDATE.format("x[0].detach() / length"), _INIT),
        Example(_UPDATE.format("torch.rand(4) / length"), _INIT),
        Example("x = x + self.rates" + _UPDATE.format("torch.arange(4.0) / length"), _INIT),
    ],
)
def high_water_mark(subject: Subject) -> Outcomes:
    """Tables that are rebuilt from the largest length so far, as in dynamic RoPE, export with one integer buffer.

    The buffer holds that length, and which branch set it last. Each call of the exported program updates it with
    `copy_`, and computes the tables from it. Eager mode keeps the branches, and never reads the buffer.
    """
    if (guard := plain_guard(subject)) is None:
        return
    for node in subject.find(ast.If):
        if subject.decides(node.test) and not subject.draft.is_elif(node) and subject.effects([node]).stores:
            with contextlib.suppress(NoPlainForm):
                mark = find_mark(subject, node)
                setup = _setup(subject, mark) if _has_buffer(subject) else []
                change = beside_span(subject, mark.span, _traced(subject, mark), guard)
                reason = f"Tensor values decide when `{mark.name}` and the tables that follow from it change."
                yield Edit(node, reason, [change], _note(subject, mark), setup)


def _has_buffer(subject: Subject) -> bool:
    return "export" in subject.options.tracers and subject.options.state == "keep"


def _setup(subject: Subject, mark: HighWaterMark) -> list[Any]:
    name, unit = f"{mark.name}_state", subject.unit
    if subject.program.resolver.is_live or unit.source.owner is not None:
        is_possible = can_set_up(subject.program, unit)
    elif any(map(is_unseen, mark.modules)):
        is_possible = subject.options.edits_users
    else:
        is_possible = bool(initialisers_for(unit)) and all(initialisers_for(unit))
    if not is_possible or name in unit.source.module.text:
        raise NoPlainForm
    return [statements(_SETUP, state=f"self.{name}", name=literal(name))]


def _note(subject: Subject, mark: HighWaterMark) -> str:
    if subject.options.state == "fresh":
        return ""
    notes = [f"ONNX does not keep `{mark.name}` from call to call."] if "onnx" in subject.options.tracers else []
    if "export" in subject.options.tracers and "*" in mark.writes[0].store.name:
        notes.append(f"To export with a prefix before `{mark.name}`, register a buffer with that prefix too.")
    return " ".join([*notes, NOT_SHARED] if _has_buffer(subject) else notes)


def _traced(subject: Subject, mark: HighWaterMark) -> list[Any]:
    branch = subject.fresh("branch")
    load, save = _load_and_save(subject, mark, branch)
    steps = [step for arm in mark.arms for step in arm.steps]
    return [
        *load,
        *_updates(subject, mark, branch),
        *save,
        *steps,
        *_checks(subject, mark),
        *_tables(subject, mark, branch),
    ]


def _load_and_save(subject: Subject, mark: HighWaterMark, branch: str) -> tuple[list[Any], list[Any]]:
    """Return the statements that load the length, and those that save it: in the buffer, or the attribute."""
    tracers, write = subject.options.tracers, mark.writes[0]
    owner, is_computed = write.store.owner, "*" in write.store.name
    parts = {"length": mark.variable, "branch": branch, "own": mark.alias or write.attribute, "owner": owner}
    parts |= {"state": subject.fresh("state") if is_computed else f"{write.attribute}_state", "key": write.key}
    parts["attribute"] = write.attribute
    load, save = [statements(_LOAD, **parts)], [statements(_SAVE, **parts)]
    if is_computed:
        key = ast.unparse(write.key)
        if isinstance(write.key, ast.JoinedStr):
            key = f"{key[:-1]}_state{key[-1]}".replace("'", '"')
        else:
            key = f'{key} + "_state"'
        load.insert(0, statements("{state} = getattr({owner}, {name})", name=key, **parts))
    keep = "setattr({owner}, {key}, {length})" if is_computed else "{attribute} = {length}"
    if subject.options.state == "fresh":  # The decorator of `fresh-state` takes the write back.
        load = [statements("{length}, {branch} = {own}, 0", **parts)]
        save = [statements(keep, **parts)]
    elif tracers != {"export"}:
        load, save = ([if_chain([(_KEEPS_STATE, code)])] if "export" in tracers else [] for code in (load, save))
        load.insert(0, statements("{length}, {branch} = {own}, 0", **parts))
    if "compile" in tracers and subject.options.state == "keep":
        save.append(statements(f"if not torch.compiler.is_exporting():\n    {keep}", **parts))
    if mark.alias:
        load.append(statements("{own} = {length}", **parts))
    return load, save


def _updates(subject: Subject, mark: HighWaterMark, branch: str) -> list[Any]:
    """Return code that evaluates each arm's test, and updates the length and the number of the branch."""
    code, names = [], {}
    update = "{length}, {branch} = torch.where({taken}, {new}, {length}), torch.where({taken}, {number}, {branch})"
    for number, node, write in zip(itertools.count(1), mark.branches, mark.writes):
        names[node] = subject.fresh("grows" if number == 1 else "resets")
        parts = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
        tests = [Moved(part, dict.fromkeys(mark.reads & set(ast.walk(part)), mark.variable)) for part in parts]
        passed = [expression("~{name}", name=names[outer]) for outer in subject.ancestors(node) if outer in names]
        code.append(statements("{taken} = {test}", taken=names[node], test=chained(" & ", [*passed, *tests])))
        values = {"taken": names[node], "new": write.source, "number": literal(number)}
        code.append(statements(update, length=mark.variable, branch=branch, **values))
    return code


def _checks(subject: Subject, mark: HighWaterMark) -> list[Any]:
    """Return code that checks, while tracing, what the source does not show: that only an integer changes."""
    tests = [expression("{new} != {old}", new=write.code, old=write.attribute) for write in mark.constants]
    if not mark.is_integer and _has_buffer(subject):
        tests.insert(0, expression("{length}.is_floating_point()", length=mark.variable))
    failure = statements('raise NotImplementedError("A graph keeps only an integer length between calls.")')
    return [if_chain([(chained(" or ", tests), failure)])] if tests else []


def _tables(subject: Subject, mark: HighWaterMark, branch: str) -> list[Any]:
    """Return code that sets each table to that of the arm which ran last."""
    code = []
    for name in mark.tables:
        writes = [arm.writes[name] for arm in mark.arms]
        value = writes[0].attribute
        for number, write in enumerate(writes, 1):
            if number > 1:
                code.append(statements("{name} = {value}", name=(local := subject.fresh("table")), value=value))
                value = local
            value = call("torch.where", f"{branch} == {number}", write.code, value)
        code.append(set_for_this_call(subject, writes, value))
    return code
