from __future__ import annotations

import ast
import dataclasses
import json
from typing import Any

from rewriter.analysis.signatures import defaults_of
from rewriter.analysis.values import ARRAYS, Kind
from rewriter.engine.code import Change, Replace, escaped, expression, literal
from rewriter.engine.draft import Splice
from rewriter.engine.rule import Edit, Outcomes, Refusal, Stage
from rewriter.jax_source import contracts
from rewriter.jax_source.callables import Signature, Site, alternatives, is_open_ended
from rewriter.jax_source.subject import JaxSubject
from rewriter.transforms.jax_source.definition import JaxExample, jax_rule
from rewriter.transforms.jax_source.imports import Imports

BLOCK = """
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(4)(nn.BatchNorm(use_running_average=not train)(x))
"""
RUN = "return nn.remat(Block{})().init_with_output(jax.random.key(0), x, {})[0]"
SCALE = "@jax.{}\ndef scale(x, {}double):\n    return x * 2 if double else x"


@jax_rule(
    Stage.GUARD,
    fixes=[
        JaxExample(RUN.format(", static_argnums=(1,)", "train=True"), outside=BLOCK),
        JaxExample("return scale(x, True)", outside=SCALE.format("jit", "")),
    ],
    leaves=[JaxExample(RUN.format(", static_argnums=(2,)", "True"), outside=BLOCK)],
    refuses=[JaxExample("return scale(x, double=True)", outside=SCALE.format("checkpoint", "*, "))],
)
def jax_static_arguments(subject: JaxSubject) -> Outcomes:
    """An argument that is used as a Python value, here or in a callee, is declared static to `jit` or `remat`.

    In Flax's lifted transforms the module counts as argument 0. Where a transform knows static arguments only by
    position, the calls in the file pass them by position.
    """
    program = subject.program
    sites = [site for site in program.transformed if site.node in subject.draft.parents]
    for site in sorted(sites, key=lambda site: site.node.lineno):
        if not site.transform.numbers or (site.call is not None and is_open_ended(site.call)):
            continue
        answers = [_Repair(subject, site, target).answer() for target in program.targets_of(site)]
        if len({target.node for target in program.targets_of(site)}) > 1 and any(answers):
            reason = "This transform is applied to several functions, and a flag of one of them is traced."
            yield Refusal(site.node, reason, "Apply it to each function separately.")
        else:
            yield from filter(None, answers[:1])


@dataclasses.dataclass
class _Repair:
    """Works out how the options of one transform, and its calls, must change so that its flags are static."""

    subject: JaxSubject
    site: Site
    target: Signature

    def __post_init__(self) -> None:
        program, self.transform = self.subject.program, self.site.transform
        self.calls = program.calls_through(self.site, self.target)
        self.first = self.target.first_position(self.transform)
        self.numbers = alternatives(self.site.option(self.transform.numbers), program.module.definitions)
        self.names = alternatives(self.site.option(self.transform.names), program.module.definitions)
        self.flags = [name for name in self.target.parameters if self._is_flag(name)]

    def _passed(self, name: str) -> list[ast.expr]:
        return [given[name] for call, signature in self.calls if name in (given := signature.passed_by(call))]

    def _is_array(self, name: str) -> bool:
        return any(self.subject.program.all_facts.value(node).only(ARRAYS) for node in self._passed(name))

    def _is_flag(self, name: str) -> bool:
        roles, facts = self.subject.program.roles, self.subject.program.all_facts
        if roles is None or self.target.parameters[name] not in roles.flags or name == "self" or self._is_array(name):
            return False
        if self.target.parameters[name] in self.subject.program.traced:  # An inner `vmap` maps it.
            return False
        is_unseen = not self.calls or any(is_open_ended(call) for call, _ in self.calls)
        return is_unseen or any(not facts.value(node).only(Kind.NONE) for node in self._passed(name))

    def _position(self, name: str) -> int | None:
        """Return the number by which the transform knows the parameter, or `None` if no number can name it."""
        target, transform = self.target, self.transform
        if name not in target.positional:
            return None
        position = target.positional.index(name) + self.first
        is_checked = transform.compiles and transform.self_at is not None and not target.is_bound
        is_past = position + contracts.LIFTED_JIT_SHIFT >= len(target.positional) and not target.node.args.vararg
        return None if is_checked and is_past else position

    def _name_at(self, number: Any) -> str:
        """Return the parameter that a static position names, if any. Flax's transforms do not count from the end."""
        positional = self.target.positional
        if number < 0 and self.transform.self_at is None:
            return positional[number] if -number <= len(positional) else ""
        index = number - self.first
        return positional[index] if 0 <= index < len(positional) else ""

    def answer(self) -> Edit | Refusal | None:
        if any(items is None for _, items in (*self.numbers, *self.names)):
            return None  # They are computed, so only a run could tell.
        by_name = [name for name in self.flags if self._position(name) is None]
        if by_name and not self.transform.names:
            reason = f"`{by_name[0]}` is used as a Python value, and this transform traces keyword arguments."
            return Refusal(self.site.node, reason, "Bind it with `functools.partial` first, or make it positional.")
        options = self._options(by_name)
        try:
            moves = self._to_keywords(by_name) or self._to_positions()
        except ValueError as error:
            advice = "Pass each static argument in the way that the transform is told of it."
            return Refusal(self.site.node, str(error), advice)
        if not options and not moves:
            return None
        imports = Imports(self.subject, self.site.node)
        changes = self._declared(options, imports) if options else moves
        listed = ", ".join(f"`{name}`" for name in self.flags)
        reason = f"{listed} must be static: used as a Python value." if listed else "An array is declared static."
        by_position = not self.transform.infers_names and not self.calls and bool(self.flags)
        is_optional = any(name in defaults_of(self.target.node.args) for name in self.flags)
        assumes = (
            f"every caller passes {listed}" if by_position and is_optional and not self.transform.compiles else ""
        )
        way = "keyword" if by_name else "position"
        note = f"Callers in other files must pass {listed} by {way}." if by_position else ""
        return Edit(self.site.node, reason, [*changes, *imports.changes], note, assumes=assumes)

    # The options

    def _options(self, by_name: list[str]) -> dict[Any, Any]:
        """Return the new items, by the expression that they replace, or by keyword for an option that is missing."""
        transform = self.transform
        infers = transform.infers_names and not self.target.is_hidden
        # Given only one of the two options, `jax.jit` derives the other.
        if infers and not self.numbers and (self.names or by_name):
            return self._corrected(transform.names, self.names, self.flags)
        named = {name for _, items in self.names for name in items or ()}
        is_positional = [name for name in self.flags if name not in by_name and self._needs_number(name, named)]
        options = self._corrected(transform.numbers, self.numbers, [self._position(name) for name in is_positional])
        if transform.infers_names and (by_name or self.names or not infers):
            numbered = [self._name_at(number) for _, items in self.numbers for number in items or ()]
            derived = [name for name in numbered if name and infers and not self.names]
            keywords = [name for name in self.flags if self._is_by_keyword(name) or not self.calls]
            by_name = [*by_name, *keywords, *derived]
        return options | self._corrected(transform.names, self.names, by_name)

    def _is_by_keyword(self, name: str) -> bool:
        return any(keyword.arg == name for call, _ in self.calls for keyword in call.keywords)

    def _needs_number(self, name: str, named: set[str]) -> bool:
        by_position = any(node in call.args for call, _ in self.calls for node in self._passed(name))
        return by_position or not (
            name in named or (self.target.is_hidden and self.transform.infers_names and self.calls)
        )

    def _corrected(self, keyword: str, given: list[tuple[Any, Any]], wanted: list[Any]) -> dict[Any, Any]:
        """Return new items, as text, for each form of an option that lacks one of `wanted` or has a wrong one."""
        found = {}
        for node, items in given or [(keyword, [])]:
            named = [self._name_at(item) if isinstance(item, int) else item for item in items]
            missing = [w for w in wanted if (self._name_at(w) if isinstance(w, int) else w) not in named]
            kept = [
                item
                for item, name in zip(items, named, strict=True)
                if not self._is_mistaken(item, name, bool(missing))
            ]
            if missing or kept != items:
                texts = [json.dumps(item) for item in sorted({*kept, *missing})]
                found[node] = f"{texts[0]}," if len(texts) == 1 else ", ".join(texts)
        return found

    def _is_mistaken(self, item: Any, name: str, lacks_flag: bool) -> bool:
        """Return whether an item of an option has to go.

        A static array cannot be hashed. Beside a flag that is traced, it is most likely counted wrongly.
        """
        if name not in self.target.parameters:
            may_be_meant = self.transform.infers_names or self.target.node.args.vararg
            return lacks_flag and isinstance(item, int) and not may_be_meant
        if name in self.flags and isinstance(item, int) and self._position(name) is None:
            return True
        if self._is_array(name):
            return lacks_flag or self.transform.compiles
        roles = self.subject.program.roles
        return lacks_flag and roles is not None and self.target.parameters[name] in roles.arrays

    def _declared(self, options: dict[Any, Any], imports: Imports) -> list[Change]:
        """Return the changes that write `options` into the transform."""
        replaced: list[Change] = [
            Replace(node, expression(f"({items})")) for node, items in options.items() if not isinstance(node, str)
        ]
        if replaced:
            return replaced
        draft, node, transform = self.subject.draft, self.site.call, self.site.function
        keywords = {name: expression(f"({items})") for name, items in options.items()}
        if node is None:
            return [Replace(transform, _call(imports.name("functools.partial"), [transform], keywords))]
        last = max((*node.args, *node.keywords), key=draft.end_of, default=None)
        if last is None:
            return [Replace(node, _call(node.func, [], keywords))]
        end = draft.end_of(last)
        if draft.text_between(end, draft.end_of(node)).count(")") > 1:  # The last argument is in parentheses.
            line, column = draft.end_of(node)
            end = (line, column - 1)
        text = "".join(f", {name}=({items})" for name, items in options.items())
        return [self._edited_in_place(node, [Splice(end, end, text)])]

    def _edited_in_place(self, call: ast.Call, splices: list[Splice]) -> Replace:
        """Apply `splices` to the text of a call, which so keeps its layout and its comments."""
        draft = self.subject.draft
        text = draft.text_between(draft.start_of(call), draft.end_of(call), splices)
        return Replace(call, expression(escaped(text)))

    # The calls

    def _to_keywords(self, names: list[str]) -> list[Change]:
        """Change the calls to pass `names`, and all that follows them, by keyword."""
        changes: list[Change] = []
        for call, signature in self.calls:
            by_position = signature.positional[: len(call.args)]
            if (start := next((i for i, name in enumerate(by_position) if name in names), None)) is not None:
                if call not in self.subject.draft.parents or is_open_ended(call):
                    raise ValueError(f"A call passes `{by_position[start]}` by position, and cannot be changed.")
                keywords = dict(zip(by_position[start:], call.args[start:], strict=True))
                keywords |= {str(keyword.arg): keyword.value for keyword in call.keywords}
                changes.append(Replace(call, _call(call.func, call.args[:start], keywords)))
        return changes

    def _to_positions(self) -> list[Change]:
        """Change the calls to pass flags by position, for a transform that knows static arguments only that way."""
        named = {name for _, items in self.names for name in items or ()}
        static = [name for name in self.flags if self._position(name) is not None and name not in named]
        if self.transform.infers_names or not static:
            return []
        if not self.transform.compiles:  # Each position that is declared has to be filled.
            static += [self._name_at(number) for _, items in self.numbers for number in items or ()]
        found = {call: self._positional(call, signature, static) for call, signature in self.calls}
        return [change for change in found.values() if change is not None]

    def _positional(self, call: ast.Call, signature: Signature, static: list[str]) -> Replace | None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        needed = [n for n in static if n in keywords or not (self.transform.compiles or is_open_ended(call))]
        end = max((signature.positional.index(n) + 1 for n in needed if n and n in signature.positional), default=0)
        if end <= len(call.args):
            return None
        if call not in self.subject.draft.parents or is_open_ended(call):
            raise ValueError(f"A call passes `{needed[0]}` by keyword, and cannot be changed from here.")
        draft, moved = self.subject.draft, call.keywords[: end - len(call.args)]
        if tuple(keyword.arg for keyword in moved) == signature.positional[len(call.args) : end]:
            splices = []
            for keyword in moved:
                line, column = start = draft.start_of(keyword)
                width = draft.text_between(start, draft.end_of(keyword)).index("=") + 1
                splices.append(Splice(start, (line, column + width), ""))
            return self._edited_in_place(call, splices)
        defaults, args = defaults_of(signature.node.args), list[Any](call.args)
        for name in signature.positional[len(args) : end]:
            if name not in keywords and not isinstance(defaults.get(name), ast.Constant):
                raise ValueError(f"A call leaves out `{name}`, which comes before a static argument.")
            args.append(keywords.pop(name) if name in keywords else literal(defaults[name].value))  # type: ignore[attr-defined]
        return Replace(call, _call(call.func, args, keywords))


def _call(function: Any, args: list[Any], keywords: dict[Any, Any]) -> Any:
    """Build a call as `engine.code.call` does, but with any keyword, `function` included."""
    slots = ["{args}"] if args else []
    slots += [f"{name}={{keyword_{name}}}" for name in keywords]
    parts = {f"keyword_{name}": value for name, value in keywords.items()}
    return expression(f"{{function}}({', '.join(slots)})", function=function, args=args, **parts)
