from __future__ import annotations

import ast
import functools
from typing import Any

from rewriter.analysis.construction import can_set_up, initialiser_of
from rewriter.analysis.contracts import MUTABLE_CONFIG
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, expression, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.sources.module import SourceModule

CONFIG = "self.config = SimpleNamespace(scale=2.0, use_cache=True)"
IMPORT = "from types import SimpleNamespace"


@rule(
    Stage.TIDY,
    (),
    fixes=[
        Example("return x * self.config.scale", CONFIG, IMPORT),
        Example('return x + getattr(self.config, "shift", 0.5)', CONFIG, IMPORT),
        Example('return x + self.config.shift if hasattr(self.config, "shift") else x', CONFIG, IMPORT),
    ],
    leaves=[
        Example("return x if self.config.use_cache else -x", CONFIG, IMPORT),
        Example(
            "return x * self.config.scale", CONFIG, f"{IMPORT}\n\n\ndef rescale(model):\n    model.config.scale = 3.0"
        ),
    ],
)
def config_lookup(subject: Subject) -> Outcomes:
    """A look-up in `self.config` moves into `__init__`, if nothing is known to assign that field later.

    Fields that transformers or its users change on a built model stay where they are: private ones such as
    `_attn_implementation`, token ids, `vocab_size`, `use_cache` and the like, and any that the model's own files assign.
    At load time the field's current value is taken, and a later change of it has no effect on the model.
    """
    if [parameter.arg for parameter in subject.node.args.args[:1]] != ["self"] or subject.unit.source.owner is None:
        return
    lookups = [(node, field) for node in subject.find(ast.Attribute, ast.Call) if (field := _field_of(node))]
    if not lookups or not can_set_up(subject.program, subject.unit):
        return
    assigned = _assigned_fields(subject)
    for node, field in lookups:
        if (
            field.startswith("_")
            or field in MUTABLE_CONFIG
            or {field, "*"} & assigned
            or not _is_settled(subject, node, field)
        ):
            continue
        name = _attribute_for(node, field)
        setup = statements(
            "{own} = {lookup}",
            own=f"self.{name}",
            lookup=expression(ast.unparse(node).replace("{", "{{").replace("}", "}}").replace("'", '"')),
        )
        reason = f"`{field}` is looked up in the configuration on every call."
        yield Edit(node, reason, [Replace(node, f"self.{name}")], f"Freezes `config.{field}`.", [setup])


def _field_of(node: ast.AST) -> str:
    match node:
        case ast.Attribute(value=ast.Attribute(value=ast.Name(id="self"), attr="config"), ctx=ast.Load()):
            return node.attr
        case ast.Call(func=ast.Name(id="hasattr" | "getattr"), args=[owner, ast.Constant(value=str(field)), *rest]):
            is_plain = all(isinstance(d, ast.Constant) and not isinstance(d.value, (str, bytes)) for d in rest)
            return field if ast.unparse(owner) == "self.config" and field.isidentifier() and is_plain else ""
    return ""


def _attribute_for(node: Any, field: str) -> str:
    if isinstance(node, ast.Call) and node.func.id == "hasattr":  # type: ignore[attr-defined]
        return f"config_has_{field}"
    default = repr(node.args[2].value) if isinstance(node, ast.Call) and len(node.args) > 2 else ""
    suffix = "".join(c if c.isalnum() else {"-": "m"}.get(c, "_") for c in default.lower())
    return f"config_{field}" + (f"_or_{suffix}" if suffix else "")


def _is_settled(subject: Subject, node: Any, field: str) -> bool:
    """Whether the look-up gives a plain value, and cannot raise in `__init__`."""
    parent = subject.parent(node)
    if (isinstance(parent, (ast.Attribute, ast.Subscript)) and parent.value is node) or getattr(
        parent, "func", None
    ) is node:
        return False
    if f"self.{_attribute_for(node, field)}" in subject.unit.source.module.text:
        return False
    if subject.program.world.is_live:
        modules = [m for r in subject.unit.receivers() for m in subject.program.world.instances(r)]  # type: ignore[attr-defined]
        configs = [getattr(module, "config", None) for module in modules]
        return all(
            config is not None
            and _is_plain(
                config, field, isinstance(node, ast.Call) and (len(node.args) > 2 or node.func.id == "hasattr")
            )
            for config in configs
        )  # type: ignore[attr-defined]
    initialiser = initialiser_of(subject.unit.source)
    text = "" if initialiser is None else ast.unparse(initialiser.node)
    if "self.config = " not in text and "super().__init__(config" not in text:
        return False
    if "self.config = " not in text and not any(
        "Model" in ast.unparse(base) for base in subject.unit.source.owner.bases
    ):  # type: ignore[union-attr]
        return False
    is_total = isinstance(node, ast.Call) and (len(node.args) > 2 or node.func.id == "hasattr")  # type: ignore[attr-defined]
    is_certain = subject.node.name == "forward" and subject.parent(subject.statement_of(node)) is subject.node
    is_certain &= not any(isinstance(outer, (ast.IfExp, ast.BoolOp, ast.Lambda)) for outer in subject.ancestors(node))
    is_certain &= not any(
        jump.lineno < node.lineno and jump is not subject.statement_of(node) for jump in subject.find(ast.Return)
    )
    return (is_total or is_certain) and subject.value(node).only(Kind.STATIC | Kind.NONE)


def _is_plain(config: Any, field: str, may_be_missing: bool) -> bool:
    if hasattr(type(config), field) and isinstance(getattr(type(config), field), property):
        return False
    try:
        return type(getattr(config, field)) in (bool, int, float, str, type(None))
    except AttributeError:
        return may_be_missing
    except Exception:
        return False


def _assigned_fields(subject: Subject) -> frozenset[str]:
    modules = {unit.source.module for unit in subject.program.units.values() if unit.source.owner is not None}
    own = {subject.unit.source.module}
    return frozenset().union(
        *(
            _assigned_in(module)
            for module in (modules if subject.program.world.is_live else own)
            if module in own or module.name.rpartition(".")[0] == subject.unit.source.module.name.rpartition(".")[0]
        )
    )


@functools.lru_cache(maxsize=64)
def _assigned_in(module: SourceModule) -> frozenset[str]:
    """The fields that the module assigns on anything called a configuration. `*` stands for a computed name."""
    found = set()
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            found |= {node.attr} if "config" in ast.unparse(node.value).lower() else set()
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and len(node.args) == 3:
            found |= {getattr(node.args[1], "value", "*")} if "config" in ast.unparse(node.args[0]).lower() else set()
    return frozenset(found)
