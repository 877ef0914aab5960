"""Follows the values that tensor values make `None` or not, to see whether every use of them can be rewritten."""

from __future__ import annotations

import ast
from typing import Literal

from rewriter.analysis import contracts
from rewriter.analysis.effects import callee_units
from rewriter.analysis.facts import Facts
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import External
from rewriter.analysis.signatures import argument_nodes
from rewriter.analysis.syntax import ancestors
from rewriter.analysis.values import Kind, Place, Value
from rewriter.sources.module import parents_in

Use = Literal["passed on", "tested", "present", "attention mask", "library argument", "escapes"]


def deciding_places(value: Value) -> frozenset[Place]:
    return value.optional.union(*(deciding_places(part) for part in value.parts()))


def use_of(program: Program, unit: Unit, facts: Facts, parents: dict[ast.AST, ast.AST], node: ast.AST) -> Use:
    """Return what the code does with `node`, whose value is, or holds, such an optional."""
    value, parent = facts.value(node), parents.get(node)
    is_name = isinstance(node, ast.Name) and bool(value.optional)
    targets = (ast.Name, ast.Attribute, ast.Subscript, ast.Starred, ast.Tuple, ast.List)
    if isinstance(node, targets) and isinstance(node.ctx, ast.Store):
        return "passed on" if isinstance(node, (ast.Name, ast.Tuple)) else "escapes"
    if isinstance(parent, ast.Compare) and isinstance(parent.ops[0], (ast.Is, ast.IsNot)) and parent.left is node:
        return "tested" if facts.value(parent.comparators[0]).only(Kind.NONE) else "escapes"
    call = parents.get(parent) if isinstance(parent, ast.keyword) else parent
    if isinstance(call, ast.Call) and facts.external(call.func).startswith(contracts.RUNTIME):
        return "passed on"
    if is_name and not value.may_be(Kind.NONE):
        return "present"
    if isinstance(parent, ast.Return):
        is_own = next(p for p in ancestors(parents, node) if isinstance(p, ast.FunctionDef)) is facts.function
        return "escapes" if is_own and unit.is_root else "passed on"
    if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.Tuple, ast.Lambda, ast.NamedExpr, ast.Expr)):
        return "passed on"
    if isinstance(parent, ast.IfExp) and node is not parent.test:
        return "passed on"
    if isinstance(parent, ast.Subscript) and node is parent.value and not value.optional:
        return "passed on"
    if isinstance(call, ast.Call) and node is not call.func:
        return _as_argument(program, facts, call, node, is_name)
    return "escapes"


def _as_argument(program: Program, facts: Facts, call: ast.Call, node: ast.AST, is_name: bool) -> Use:
    if called := list(callee_units(program, facts, call)):
        inner = [(function, unit) for function, unit in called if unit.source is function.layers[-1].source]
        named = [argument_nodes(u.source.node.args, call, f.receiver is not None).values() for f, u in inner]
        is_followed = all(node in nodes for nodes in named) and all(program.editable(u.source) for _, u in inner)
        return "passed on" if is_followed else "escapes"
    name, keyword, position = contracts.ATTENTION
    masks = [*call.args[position : position + 1], *(k.value for k in call.keywords if k.arg == keyword)]
    is_causal = any(k.arg == "is_causal" for k in call.keywords) or len(call.args) > position + 2
    if facts.external(call.func) == name and node in masks and (not is_causal or decided_causality(facts, call)):
        return "attention mask"
    targets = facts.value(call.func).references
    is_torch = any(isinstance(target, External) and target.name.startswith("torch.") for target in targets)
    return "library argument" if is_name and is_torch else "escapes"


def decided_causality(facts: Facts, call: ast.Call) -> dict[str, ast.expr]:
    """Return attention's `causal`, `query` and `key`, if tensor values decide the first and all can be read twice."""
    given = dict(zip(("query", "key"), call.args, strict=False)) | {k.arg: k.value for k in call.keywords if k.arg}
    if not {"is_causal", "query", "key"} <= given.keys() or not facts.value(given["is_causal"]).may_be(Kind.HOST):
        return {}
    found = {"causal": given["is_causal"], "query": given["query"], "key": given["key"]}
    calls = [node for part in found.values() for node in ast.walk(part) if isinstance(node, ast.Call)]
    return found if all(facts.external(node.func).startswith(contracts.RUNTIME) for node in calls) else {}


def escaping_optionals(program: Program) -> dict[Place, str]:
    """Return, for each branch whose optional result reaches code that cannot test it, where that happens."""
    if "optionals" not in program.memo:
        found = program.memo["optionals"] = {}
        for unit, facts in program.analysed():
            nodes = [node for node, value in facts.values.items() if deciding_places(value)]
            for node in nodes:
                parents = parents_in(facts.function)
                if not program.editable(unit.source) or use_of(program, unit, facts, parents, node) == "escapes":
                    where = f"{unit.source.qualname}, line {node.lineno}"  # type: ignore[attr-defined]
                    found |= dict.fromkeys(deciding_places(facts.value(node)) - found.keys(), where)
    return program.memo["optionals"]
