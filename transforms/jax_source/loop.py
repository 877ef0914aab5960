from __future__ import annotations

import ast

from rewriter.analysis.liveness import Liveness, assigned_names, read_names
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import UNBOUND, Kind
from rewriter.engine.code import Moved, Replace, call, statements, tuple_of
from rewriter.engine.rule import Edit, Outcomes, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.branches.arms import function
from rewriter.transforms.branches.exits import exits_in
from rewriter.transforms.jax_source.arms import UnlowerableInJax, require_arrays, require_pure
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.imports import Imports
from rewriter.transforms.jax_source.modules import ModuleUse, module_use
from rewriter.transforms.jax_source.shapes import shapes_differ


@jax_rule(
    Stage.LOWER,
    fixes=[JaxExample("steps = 0\nwhile jnp.abs(x).max() > 1:\n    x = x / 2\n    steps += 1\nreturn x * steps")],
    leaves=[JaxExample("while x.ndim < 3:\n    x = x[None]\nreturn x")],
    refuses=[JaxExample("seen = []\nwhile x.max() > 1:\n    x = x / 2\n    seen.append(x)\nreturn sum(seen)")],
)
def jax_loop(subject: JaxSubject) -> Outcomes:
    """A `while` on array values becomes `jax.lax.while_loop`, and stays a Python loop where nothing is traced.

    jax cannot differentiate that loop in reverse, so the file gains a helper that takes gradients from a replay of up
    to 1024 steps.
    """
    for node in subject.find(ast.While):
        if subject.decides(node.test):
            try:
                yield _lowered(subject, node)
            except UnlowerableInJax as error:
                yield error.refusal(node, "loop")


def _lowered(subject: JaxSubject, node: ast.While) -> Edit:
    if exits_in(node.body, ast.Return, ast.Break, ast.Continue):
        raise UnlowerableInJax("is left in a way that cannot be restructured", "Use a flag in its condition.")
    # A static part of the condition gives a Python bool, which the helper takes as well.
    tests = [node.test, *(node.test.values[-1:] if isinstance(node.test, ast.BoolOp) else ())]
    require_pure(subject, node, [node.test, *node.body], tests)
    use = module_use(subject, node, [[node.test, *node.body]])
    _require_read_only(subject, use)
    needed = {*subject.live_after(node), *read_names([node.test, *node.orelse])}
    needed |= Liveness(node.body, needed).at_start
    state = [name for name in assigned_names(node.body) if name in needed]
    _require_one_form(subject, node, state)
    imports = Imports(subject, node)
    keep_going, step = subject.fresh_at(node, "keep_going"), subject.fresh_at(node, "step")
    carried = tuple_of(state) if len(state) == 1 else state
    code = [function(keep_going, state, [], node.test), function(step, state, [Moved(node.body, {})], carried)]
    if use.creates_variables:
        template = "if {module}.is_initializing():  # Variables cannot be created inside the loop.\n    {call}"
        code.append(statements(template, module=use.receiver, call=call(step, *state)))
    run = call(imports.helper("_while_loop"), keep_going, step, *state)
    code += [statements("{names} = {run}", names=carried, run=run), Moved(node.orelse, {})]
    note = "When traced, gradients are NaN if the loop takes more than 1024 steps."
    return Edit(node, "The loop depends on array values.", [Replace(node, code), *imports.changes], note)


def _require_read_only(subject: JaxSubject, use: ModuleUse) -> None:
    is_unknown = any(not subject.value(found.func).references for found in use.calls)
    has_state = use.layers & {contracts.DRAWS, *contracts.DRAWING_LAYERS, *contracts.STATEFUL_LAYERS}
    if is_unknown or use.writes or has_state:
        what = "uses a module that may write variables or draw keys"
        raise UnlowerableInJax(what, "Use Flax's `while_loop`, and say which collections it carries.")


def _require_one_form(subject: JaxSubject, node: ast.While, state: list[str]) -> None:
    if not state:
        raise UnlowerableInJax("changes no variable that its condition reads", "Keep its state in local variables.")
    start, end = subject.facts.before[node], subject.facts.after.get(node.body[-1], {})
    starts_static = isinstance(node.test, ast.Name) and start.get(node.test.id, UNBOUND).only(Kind.STATIC)
    for name in state:
        require_arrays(f"`{name}`", start.get(name, UNBOUND), end.get(name, UNBOUND), allow_none=starts_static)
    assignments = [s for s in node.body if isinstance(s, ast.Assign) and name_of(s.targets[0]) in state]
    for statement in assignments:
        is_only = sum(name_of(other.targets[0]) == name_of(statement.targets[0]) for other in assignments) == 1
        if is_only and shapes_differ(subject, statement.value, statement.targets[0]):
            what = f"changes the shape of `{ast.unparse(statement.targets[0])}`"
            raise UnlowerableInJax(what, "Write into an array of the largest size, with `.at[i].set`.")
