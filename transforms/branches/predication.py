"""Lowers a branch that writes attributes or draws random numbers, neither of which `torch.cond` can hold.

While tracing, both arms run, one after the other. Whatever must not run needlessly is wrapped, and each write is
undone where its arm was not the one taken.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.aliases import Aliased, mutated_holders
from rewriter.analysis.effects import Draws, Effects, drawing_call
from rewriter.analysis.facts import Store
from rewriter.analysis.libraries import is_given_inplace
from rewriter.analysis.liveness import Liveness, assigned_names, in_scope, read_names
from rewriter.analysis.state import changes_nothing
from rewriter.analysis.syntax import is_name
from rewriter.analysis.values import ARRAYS, UNBOUND, UNSURE, Kind, storage_of
from rewriter.engine.code import Change, Moved, Replace, call, expression, literal, statements, tuple_of
from rewriter.engine.subject import Subject
from rewriter.sources.module import blocks_of
from rewriter.transforms.branches.arms import (
    Operands,
    Unlowerable,
    assignment,
    attribute_writes,
    draws_keyword,
    ensure_bound,
    moved_with,
    value_of,
    variables_at,
)


def needs_predication(subject: Subject, nodes: Sequence[ast.AST], effects: Effects) -> bool:
    """Return whether the code writes attributes or draws random numbers."""
    is_idle = effects.draws is Draws.IN_TRAINING and _is_evaluating(subject)
    draws = effects.draws and not is_idle and any(drawing_call(subject.facts, node) for node in in_scope(nodes))
    return bool(attribute_writes(subject, effects) or effects.called_stores or draws)


def _is_evaluating(subject: Subject) -> bool:
    modes = [subject.program.attribute(subject.unit, module, "training") for module in subject.unit.receivers()]
    return bool(modes) and all(mode and mode.constants == {False} for mode in modes)


def changes_shared_memory(subject: Subject, node: ast.If, effects: Effects) -> bool:
    """Return whether the arms cannot work on copies as a whole. Statement by statement they still may."""
    try:
        mutated_holders(subject.facts, effects.mutated, [*node.body, *node.orelse], variables_at(subject, node))
    except Aliased:
        return True
    return False


def predicated(subject: Subject, node: ast.If, results: Sequence[str]) -> list[Change]:
    """Replace the branch by its two arms in sequence. `results` are the variables that later code reads."""
    taken, variables = subject.fresh("taken"), variables_at(subject, node)
    code = [statements("{taken} = {rt}.truth({test})", taken=taken, test=node.test)]
    preamble: list[Change] = []
    later = Liveness(node.orelse, results).at_start
    from_first = [name for name in assigned_names(node.body) if name in {*later, *results}]
    from_second = [name for name in assigned_names(node.orelse) if name in results]
    for name in dict.fromkeys([*from_first, *from_second]):
        if name not in variables:
            code.insert(0, statements("{name} = {rt}.UNBOUND", name=name))
        elif variables[name].may_be(Kind.UNBOUND):
            preamble += ensure_bound(subject, node, name)
    first = _Arm(subject, taken, preamble).lowered(node.body, from_first)
    code.append(statements("if {taken} is not False:\n    {body}", taken=taken, body=first))
    if node.orelse:
        other = subject.fresh("not_taken")
        second = _Arm(subject, other, preamble).lowered(node.orelse, from_second)
        template = "if {taken} is not True:\n    {other} = {rt}.negate_truth({taken})\n    {body}"
        code.append(statements(template, taken=taken, other=other, body=second))
    return [*preamble, Replace(node, code)]


class _Arm:
    def __init__(self, subject: Subject, taken: str, preamble: list[Change]) -> None:
        self.subject, self.taken, self.preamble = subject, taken, preamble
        self.undone: set[tuple[str, str]] = set()
        """The owner and the name of each attribute that is put back where the arm is not taken."""
        self.placeholders: set[str] = set()
        """The variables that have their real values only where it is taken."""

    def lowered(self, body: list[ast.stmt], shared: Sequence[str]) -> list[Any]:
        """Return the arm, and the code that undoes it. `shared` are the variables that it sets for later code."""
        subject, opening, closing = self.subject, [], []
        for owner, names in self._written(body).items():
            before = subject.fresh("before")
            opening.append(assignment([before], call("{rt}.snapshot", owner, *names.values(), taken=self.taken)))
            closing.append(call("{rt}.rollback_unless", self.taken, owner, before))
        for name in shared:
            before = subject.fresh(f"{name}_before")
            opening.append(assignment([before], name))
            closing.append(assignment([name], call("{rt}.select", self.taken, name, before)))
        return [*opening, self._block(body), *closing]

    def _written(self, body: list[ast.stmt]) -> dict[str, dict[str, Any]]:
        """Return the code that names each attribute which the arm writes, by owner."""
        subject, effects = self.subject, self.subject.effects(body)
        found: dict[str, dict[str, Any]] = {}
        for store in attribute_writes(subject, effects):
            if not changes_nothing(subject.facts, store) or store.name in _plainly_written(body):
                name = _name_expression(store)
                key = ast.unparse(name) if isinstance(name, ast.AST) else store.name
                found.setdefault(ast.unparse(store.owner), {})[key] = name
                self.undone.add((ast.unparse(store.owner), store.name))
        for owner, name in sorted(set().union(*effects.called_stores.values())):
            if owner == "?" or "*" in name or not all(part.isidentifier() for part in owner.split(".")):
                raise Unlowerable("calls code that writes attributes which cannot be named here")
            found.setdefault(owner, {})[name] = literal(name)
            self.undone.add((owner, name))
        for owner, names in found.items():
            uses = read_names([ast.parse(owner), *(name for name in names.values() if isinstance(name, ast.AST))])
            if set(uses) & set(assigned_names(body)):
                raise Unlowerable("computes the name or the owner of an attribute that it writes")
        return found

    def _block(self, body: list[ast.stmt]) -> Moved:
        replacing: dict[Any, Any] = {}
        for statement in body:
            self._statement(statement, replacing)
        return Moved(body, replacing)

    def _statement(self, statement: ast.stmt, replacing: dict[Any, Any]) -> None:
        """Add to `replacing` what keeps one statement from having an effect where the arm is not taken."""
        if isinstance(statement, (ast.FunctionDef, ast.Raise)):
            return
        effects, guarded = self.subject.effects([statement]), len(replacing)
        writes = attribute_writes(self.subject, effects)
        in_place = [node for node in effects.mutated if node not in [store.node for store in writes]]
        lasting = [store.name for store in writes if (ast.unparse(store.owner), store.name) not in self.undone]
        reads_placeholder = not self.placeholders.isdisjoint(read_names([statement]))
        if lasting and not blocks_of(statement):
            # Such a write stays on every path, so it runs unguarded, and its value must be the real one.
            if reads_placeholder or effects.draws or effects.called_stores or in_place:
                reason = f"fills `{lasting[0]}` with a value that can be computed only where the branch is taken"
                raise Unlowerable(reason, "Fill it in `__init__`.")
            return
        self._guard(statement, effects, in_place, replacing)
        if reads_placeholder or len(replacing) > guarded:
            self.placeholders |= {*assigned_names([statement]), *read_names(in_place)}

    def _guard(
        self, statement: ast.stmt, effects: Effects, in_place: list[ast.expr], replacing: dict[Any, Any]
    ) -> None:
        """Wrap the statement, or the smallest parts of it that must not run needlessly."""
        subject = self.subject
        is_predicated = needs_predication(subject, [statement], effects)
        if _calls_must_be_skipped(subject, effects) and not blocks_of(statement):
            replacing[statement] = self._when_writing(statement, effects)
        elif blocks_of(statement) and (is_predicated or (effects.may_run_needlessly and not in_place)):
            heads = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
            if not subject.effects(heads).may_run_needlessly or subject.effects(heads).called_changes:
                raise Unlowerable("writes attributes under a condition that may fail")
            for inner in (inner for block in blocks_of(statement) for inner in block):
                self._statement(inner, replacing)
        elif is_predicated and in_place:
            raise Unlowerable("draws or writes an attribute in a statement that also changes a tensor in place")
        elif in_place or (
            not effects.may_run_needlessly and not is_predicated and not isinstance(statement, ast.Assign)
        ):
            replacing[statement] = self._when_taken(statement, effects)
        elif (value := value_of(statement)) is not None:
            parts = [value]
            if isinstance(value, ast.Call) and any(store.node is value for store in effects.stores):
                parts = [*value.args, *(keyword.value for keyword in value.keywords)]
            for part in parts:
                self._expression(part, replacing)
                if effects.stores and part not in replacing and self._is_attribute_alias(part):
                    replacing[part] = call("{rt}.detach_unless", self.taken, part)

    def _is_attribute_alias(self, node: ast.expr) -> bool:
        value = self.subject.value(node)
        is_held = any(isinstance(token, str) and "." in token for token in value.storage)
        return isinstance(node, (ast.Name, ast.Attribute)) and value.may_be(ARRAYS) and is_held

    def _when_writing(self, statement: ast.stmt, effects: Effects) -> list[Any]:
        """Wrap a statement that calls code which writes attributes, and which must not run needlessly."""
        written = set().union(*effects.called_stores.values())
        changed = set().union(*effects.called_changes.values())
        variables = variables_at(self.subject, statement)
        shared = {token for name in read_names([statement]) for token in storage_of(variables.get(name, UNBOUND))}
        if effects.mutated or shared & {f"{owner}.{name}" for owner, name in changed}:
            raise Unlowerable("changes tensors in place that may share memory", "Return the new values instead.")
        written |= {(ast.unparse(store.owner), store.name) for store in effects.stores}
        if any("*" in name for _, name in written):
            raise Unlowerable("computes the name or the owner of an attribute that it writes")
        return self._when_taken(statement, effects, sets=_places(written), changes=_places(changed))

    def _when_taken(self, statement: ast.stmt, effects: Effects, **attributes: Any) -> list[Any]:
        """Move a statement into a function that runs only where the arm is taken."""
        subject = self.subject
        results = [name for name in assigned_names([statement]) if name in subject.live_after(statement)]
        operands, name = Operands.of(subject, statement, [[statement]], results, effects), subject.fresh("step")
        self.preamble += operands.preamble
        keywords = {"mutates": operands.mutates_keyword(), "draws": draws_keyword(subject, statement, effects)}
        helper = "{rt}.when_writing" if attributes else "{rt}.when"
        run = call(helper, self.taken, name, *operands.passed(), **keywords, **attributes)
        return [operands.function(name, [statement], results or None), assignment(results, run)]

    def _expression(self, node: ast.expr, replacing: dict[Any, Any]) -> None:
        """Wrap the draws and the risky parts of an expression, and detach it where its gradient could become NaN."""
        subject, effects = self.subject, self.subject.effects([node])
        kind = drawing_call(subject.facts, node)
        is_draw = isinstance(node, ast.Call) and (kind == "sampler" or (kind and node.args))
        if isinstance(node, ast.Call) and is_draw and _is_plain_draw(subject, node):
            inner: dict[Any, Any] = {}
            for argument in node.args:
                self._expression(argument, inner)
            arguments = [moved_with(argument, inner) for argument in node.args]
            keywords = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            helper = "{rt}.draw" if kind == "sampler" else "{rt}.drop"
            replacing[node] = call(helper, self.taken, node.func, *arguments, **keywords)
        elif (
            effects.draws and isinstance(node, (ast.BinOp, ast.Compare)) and (not effects.risky or _cannot_fail(node))
        ):
            for child in (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)):
                self._expression(child, replacing)
                may_be_tensor = subject.value(child).may_be(ARRAYS | UNSURE)
                if effects.steep and may_be_tensor and not subject.effects([child]).draws:
                    inside = {n: replacing.pop(n) for n in list(replacing) if n in ast.walk(child)}
                    replacing[child] = call("{rt}.detach_unless", self.taken, Moved(child, inside))
        elif not effects.may_run_needlessly:
            operands = Operands.of(subject, node, [[node]], (), effects)
            draws = draws_keyword(subject, node, effects)
            replacing[node] = call("{rt}.when", self.taken, operands.lambda_of(node), *operands.passed(), draws=draws)
        elif effects.steep:
            for name in (n for n in in_scope([node]) if isinstance(n, ast.Name) and self._may_carry_gradient(n)):
                replacing[name] = expression("{rt}.detach_unless({taken}, {name})", taken=self.taken, name=name.id)

    def _may_carry_gradient(self, name: ast.Name) -> bool:
        value, parent = self.subject.value(name), self.subject.parent(name)
        if isinstance(parent, ast.Attribute) and not self.subject.value(parent).may_be(ARRAYS | UNSURE):
            return False  # Only its shape or the like is read.
        return isinstance(name.ctx, ast.Load) and (value.holds(ARRAYS) or (value.may_be(UNSURE) and value.fed))


def _calls_must_be_skipped(subject: Subject, effects: Effects) -> bool:
    """Return whether undoing the writes of the code that is called does not make up for having run it."""
    calls = subject.effects(effects.called_stores)
    return bool(effects.called_changes or (effects.called_stores and not calls.may_run_needlessly))


def _cannot_fail(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub, ast.Mult))


def _places(attributes: set[tuple[str, str]]) -> Any:
    return tuple_of([tuple_of([owner, literal(name)]) for owner, name in sorted(attributes)]) if attributes else None


def _is_plain_draw(subject: Subject, node: ast.Call) -> bool:
    """Return whether the result of the draw has no gradient, or for dropout only that of a product."""
    site = subject.facts.calls[node]
    is_method = not site.name and not subject.value(node.func).references
    return not (
        is_method or site.open_ended or is_given_inplace(site) or site.operation in ("gumbel_softmax", "rrelu")
    )


def _name_expression(store: Store) -> Any:
    if isinstance(store.node, ast.Call):
        name = store.node.args[1 if is_name(store.node.func, "setattr") else 0]
        return literal(store.name) if isinstance(name, ast.Constant) else name
    return literal(store.name)


def _plainly_written(body: list[ast.stmt]) -> set[str]:
    """Return the attributes that the arm itself fills. For them its test is the test of whether they are unset."""
    targets = [t for s in body if isinstance(s, ast.Assign) and not _reads_own_target(s) for t in s.targets]
    return {n.attr for target in targets for n in ast.walk(target) if isinstance(n, ast.Attribute)}


def _reads_own_target(statement: ast.Assign) -> bool:
    return ast.unparse(statement.targets[0]) in {
        ast.unparse(node) for node in ast.walk(statement.value) if isinstance(node, ast.Attribute)
    }
