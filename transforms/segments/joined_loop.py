from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from rewriter.analysis.liveness import assigned_names, read_names, root_name
from rewriter.analysis.syntax import attribute_of
from rewriter.engine.code import Change, Moved, Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.segments.graph import Condition, Graph, Term, Unsupported, escaped
from rewriter.transforms.segments.lists import GrowingList
from rewriter.transforms.segments.printing import Printer, as_test, inline
from rewriter.transforms.segments.statements import Statements
from rewriter.transforms.segments.values import Invariant
from rewriter.transforms.sizes.obstacles import obstacles_in
from rewriter.transforms.sizes.origins import integer, operation_of
from rewriter.transforms.traced_forms import if_chain, is_fallback, with_real_sizes

_GRID = "grid = (x[:, :2] > 0).long() + 2\npieces = []\nfor h, w in grid.tolist():\n"
_JOIN = "\nreturn x * torch.cat(pieces).sum()"
_CHECK = 'torch._assert_async({0}, "the pieces do not fit")'
NOTE = "While tracing, one check with one message stands for each error that the loop can raise."


@rule(
    Stage.GUARD,
    TORCH_COMPILERS,
    fixes=[
        Example(
            _GRID + "    pieces.append(torch.arange(h).unsqueeze(1).expand(-1, w).flatten())" + _JOIN, target="export"
        )
    ],
    leaves=[
        Example(_GRID + "    pieces.append(torch.randperm(h * w))" + _JOIN, target="export"),
        Example(_GRID + "    pieces.append(torch.arange(h))\nreturn x * pieces[0].sum()", target="export"),
    ],
)
def joined_loop(subject: Subject) -> Outcomes:
    """Vectorise a loop that computes indices, such as position ids, for each image or row, and concatenates them.

    Each element is computed from its piece and its place in it, which come from `repeat_interleave` and `cumsum`. The
    graph has no loop, and an export takes any number of pieces. Inner loops, `itertools.groupby`, iterators and
    running offsets are covered. Eager mode, plain `torch.compile` and jax keep the loop.
    """
    for loop in subject.find(ast.For):
        if not is_fallback(subject, loop) and not any(isinstance(o, ast.For) for o in subject.ancestors(loop)):
            with contextlib.suppress(Unsupported):
                yield _vectorised(subject, loop)


def _vectorised(subject: Subject, loop: ast.For) -> Edit:
    if subject.scope_of(loop) is not subject.node or subject.live_after(loop).intersection(assigned_names([loop])):
        raise Unsupported
    graph = Graph()
    body = Statements(graph, subject.unit.source.module, subject.facts, {}, subject.program)
    made = _take_state(subject, loop, body)
    lists = [name for name, value in body.variables.items() if isinstance(value, GrowingList)]
    graph.device = _device(body, loop)
    body.loop(loop)
    results, changes = list(body.writes), list[Change]()
    for name in lists:
        results.append(_joined(subject, loop, name, body, changes))
        if results[-1].needs:
            raise Unsupported
    terms = {part for result in results for part in result.parts()}
    if all(term.level is None or term.level.lengths.level is None for term in terms):
        raise Unsupported  # No size depends on tensor values.
    inside = set(ast.walk(loop))
    blockers = inside.intersection([*subject.facts.tests, *(obstacle.at for obstacle in obstacles_in(subject))])
    if subject.options.is_minimal and not any(isinstance(node, ast.For) for node in blockers):
        raise Unsupported  # Other rules have shorter edits.
    _check_writes(subject, loop)
    # Where the loop cannot be traced, there is nothing to fall back on.
    asserts = bool(blockers) and subject.is_torch_only
    assumptions = _distinct(graph.assumptions)
    traced = _source(subject, loop, graph, results, assumptions if asserts else [])
    read = {term.form for result in (*results, *graph.checks) for term in result.parts()}
    names = [node for part in (*made, loop) for node in ast.walk(part) if isinstance(node, ast.Name)]
    guard, first = with_real_sizes(subject, [name for name in names if name.id in read])
    if not asserts:
        for assumption in assumptions:
            guard = expression("{guard} and " + escaped(as_test(assumption)), guard=guard)
    block = subject.draft.block_of(loop)
    span = block[block.index((*made, loop)[0]) : block.index(loop) + 1]
    between = [Moved([node], {}, with_comments=node is not span[0]) for node in span[:-1] if node not in made]
    eager = [Moved([node], {}, with_comments=node is not span[0]) for node in (*made, loop)]
    chosen = if_chain([(guard, [*first, statements(escaped(traced))]), (None, eager)])
    changes.insert(0, Replace(span, [*between, chosen]))
    if blockers:
        return Edit(loop, "Tensor values decide the pieces of this loop.", changes, NOTE)
    return Edit(loop, "The loop pins an export to one number of pieces.", changes, NOTE, blocks=())


def _take_state(subject: Subject, loop: ast.For, body: Statements) -> list[ast.stmt]:
    """Bind the lists, counters and iterators that the loop changes. Return the statements that make the iterators."""
    block, made = subject.draft.block_of(loop), list[ast.stmt]()
    names = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    earlier = block[: block.index(loop)]
    given = [(statement, *pair) for statement in earlier for pair in _assignments(statement)]
    for statement, name, value in given:
        later = earlier[earlier.index(statement) + 1 :]
        if name not in names or name in assigned_names(later):
            continue
        if isinstance(value, ast.List) and None not in (items := tuple(map(integer, value.elts))):
            if name not in read_names(later) and name not in assigned_names([loop]):
                body.variables[name] = GrowingList(None, items)  # type: ignore[arg-type]
        elif (start := integer(value)) is not None and name in assigned_names([loop]):
            body.variables[name] = Invariant(body.graph.constant(start))
        elif any(subject.facts.external(node) == "builtins.iter" for node in ast.walk(value)):
            is_movable = name not in read_names(later) and not set(read_names([value])) & set(assigned_names(later))
            is_alone = len(_assignments(statement)) == 1
            if not (is_alone and is_movable) or name in subject.live_after(loop) or subject.effects(later).writes:
                raise Unsupported
            body.variables[name] = body.iterators(value)
            made.append(statement)
    return made


def _assignments(node: ast.stmt) -> list[tuple[str, ast.expr]]:
    match node:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [(t.id, value) for t, value in zip(targets, values, strict=True) if isinstance(t, ast.Name)]
    return []


def _device(body: Statements, loop: ast.For) -> Term:
    """Return the device of the tensor whose rows the loop takes."""
    count = body.sequence(loop.iter).length
    sizes = sorted((part for part in count.parts() if ".shape[" in part.form), key=inline)
    if not sizes:
        raise Unsupported
    return body.graph.pointwise("{0}.device", sizes[0].args[0])


def _joined(subject: Subject, loop: ast.For, name: str, body: Statements, changes: list[Change]) -> Term:
    """Return the assignment that gives the list's one later use all the pieces at once."""
    graph, grown, inside = body.graph, body.variables[name], set(ast.walk(loop))
    reads = [node for node in subject.draft.parents if isinstance(node, ast.Name) and node.id == name]
    made = subject.traits.definitions(next(node for node in reads if node in inside))
    outside = [node for node in reads if node not in inside and isinstance(node.ctx, ast.Load)]
    uses = [node for node in outside if set(made) & set(subject.traits.definitions(node))]
    user = subject.parent(uses[0]) if len(uses) == 1 else None
    if not isinstance(grown, GrowingList) or not isinstance(user, ast.Call):
        raise Unsupported
    function, (_, arguments) = subject.facts.external(user.func), operation_of(subject, user)
    if function == "torch.tensor" and arguments[0] is uses[0]:
        changes.append(Replace(user.func, expression("torch.as_tensor")))
        move = "" if any(keyword.arg == "device" for keyword in user.keywords) else ".cpu()"
        return graph.term(f"{name} = {{0}}{move}", grown.numbers(graph), level=None)
    dim = integer(arguments[1]) if arguments[1:] else 0
    if function not in ("torch.cat", "torch.concat") or len(arguments) not in (1, 2) or dim is None:
        raise Unsupported
    return graph.term(f"{name} = [{{0}}]", grown.cat_outside(graph, dim), level=None)


def _check_writes(subject: Subject, loop: ast.For) -> None:
    """Raise `Unsupported` if an iteration may read what another one writes."""
    stores = [n for n in ast.walk(loop) if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store)]
    targets = [store.value for store in stores if root_name(store) not in assigned_names([loop])]
    written = {token for target in targets for token in subject.value(target).storage}
    for node in (node for node in ast.walk(loop) if isinstance(node, (ast.Name, ast.Attribute))):
        is_shared = written & subject.value(node).storage or ast.unparse(node) in map(ast.unparse, targets)
        if is_shared and node not in targets and attribute_of(subject.parent(node)) not in ("device", "shape"):
            raise Unsupported


def _distinct(tests: Iterable[Term]) -> list[Term]:
    """Return each test once, under no more conditions than it needs."""
    cases: dict[str, dict[frozenset[Condition], Term]] = collections.defaultdict(dict)
    for test in tests:
        same, needs = cases[inline(test) if test.level is None else str(id(test))], frozenset(test.needs)
        for other in [other for other in same if len({condition for condition, _ in other ^ needs}) == 1]:
            if len(other) == len(needs):  # It holds on both sides of one condition.
                needs &= other
        if not any(other <= needs for other in same):
            for other in [other for other in same if needs < other]:
                del same[other]
            same[needs] = dataclasses.replace(test, needs=tuple(need for need in test.needs if need in needs))
    return sorted((test for same in cases.values() for test in same.values()), key=lambda test: len(test.needs))


def _source(subject: Subject, loop: ast.For, graph: Graph, results: list[Term], assumptions: list[Term]) -> str:
    """Return the vectorised form as source: the assertions of `assumptions`, the checks, and the results."""
    roots = [graph.term("assert {0}", term, level=None) for term in assumptions]
    groups: dict[Any, dict[Any, list[Term]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for check in _distinct(graph.checks):
        if check.level is None:
            roots.append(graph.term("torch._check({0})", check, level=None))
        else:
            groups[check.needs][check.level].append(check)
    for by_level in groups.values():
        parts = [graph.term("{0}.all()", functools.reduce(Term.__and__, t), level=None) for t in by_level.values()]
        roots.append(graph.term(_CHECK, functools.reduce(Term.__and__, parts), level=None))
    roots += results
    # The loop's own variables are not read after it, so their names are free.
    free = set(assigned_names([loop])) - {term.form for root in roots for term in root.parts()}

    def fresh(name: str) -> str:
        if name not in free:
            return subject.fresh(name)
        free.remove(name)
        return name

    printer = Printer(roots, fresh)
    for root in roots:
        printer.statement(root)
    return printer.source()
