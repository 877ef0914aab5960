"""Which variables share memory, where that decides whether a branch may work on copies."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from rewriter.analysis.facts import Facts, Variables
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.values import Kind, storage_of


class Aliased(Exception):
    """Copies would not behave as the originals. The message completes the sentence "The branch ..."."""


def _outer_storage(tokens: Iterable[Any], variables: Variables) -> set[Any]:
    """Return those of `tokens` that stand for memory which an attribute or one of the `variables` holds."""
    held = frozenset().union(*(storage_of(value) for value in variables.values()))
    return {token for token in tokens if token in held or (isinstance(token, str) and "." in token)}


def mutated_holders(
    facts: Facts, mutated: list[ast.expr], body: Sequence[ast.stmt], variables: Variables
) -> list[str]:
    """Return the text of the outer variables and attribute paths through which `body` changes something in place."""
    holders: dict[str, None] = {}
    assigned = assigned_names(body)
    reads = [name for name in read_names(body) if name in variables]
    # A variable that only one statement sets passes through the other side of a branch.
    once = [name for name in assigned if sum(name in assigned_names([statement]) for statement in body) == 1]
    passed_on = [name for name in once if name in variables and name not in reads]
    inside = {node for statement in body for node in ast.walk(statement)}
    for target in mutated:
        value = facts.value(target)
        if value.storage and value.storage <= inside and not value.may_be(Kind.UNBOUND):
            continue  # It is always made in here, although the variable may also hold the last iteration's.
        if not value.storage and set(read_names([target])) & set(reads):
            if not isinstance(target, ast.Name):
                raise Aliased(f"changes `{ast.unparse(target)}` in place, inside a container that outlives it")
            if value.only(Kind.STATIC) and value.kind and target.id not in assigned:
                raise Aliased(f"changes `{target.id}` in place, which is not a tensor")
        for token in _outer_storage(value.storage, variables):
            sharing = [name for name in reads if token in storage_of(variables[name])]
            paths = [n for s in body for n in ast.walk(s) if isinstance(n, ast.Attribute) and ast.unparse(n) == token]
            if paths:
                sharing.append(token)
            sharing += [name for name in passed_on if sharing and token in variables[name].storage]
            if len(sharing) > 1:
                raise Aliased(
                    f"changes `{sharing[0]}` in place and also uses `{sharing[1]}`, which may share its memory"
                )
            if not sharing or (sharing[0] in variables and token not in variables[sharing[0]].storage):
                raise Aliased(f"changes `{ast.unparse(target)}` in place, inside a container that outlives it")
            if paths and facts.value(paths[0]).may_be(Kind.CONTAINER | Kind.UNKNOWN):
                raise Aliased(f"changes `{token}` in place, and with it the model's structure")
            if paths and set(read_names(paths)) & set(assigned):
                raise Aliased(f"changes `{token}` in place, and itself chooses whose that is")
            holders[sharing[0]] = None
    return list(holders)


def check_results_may_be_copies(
    facts: Facts, statement: ast.stmt, results: Iterable[str], live: Iterable[str], later: list[ast.expr]
) -> None:
    """Raise `Aliased` if `later` changes memory in place that a result shares. A traced branch returns copies."""
    before, after = facts.before[statement], facts.after.get(statement, {})
    changed = frozenset().union(*(facts.value(target).storage for target in later))
    for name in (name for name in results if name in after):
        for token in _outer_storage(after[name].storage & changed, before):
            others = [
                other for other in live if other != name and other in after and token in storage_of(after[other])
            ]
            if others:
                shared = f"`{others[0]}`"
            elif isinstance(token, str):
                shared = f"`{token}`" if "." in token else "the caller's tensor"
            else:
                continue
            raise Aliased(f"decides whether `{name}` shares memory with {shared}, which is then changed in place")
