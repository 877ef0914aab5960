from __future__ import annotations

import ast
import dataclasses
import functools
import keyword
from typing import Any

from rewriter.analysis.construction import can_set_up, initialiser_of
from rewriter.analysis.contracts import MUTABLE_CONFIG, PROBED_ATTRIBUTES
from rewriter.analysis.liveness import assigned_names
from rewriter.analysis.syntax import is_name
from rewriter.analysis.text_resolver import TextClass
from rewriter.analysis.values import Kind
from rewriter.engine.code import Replace, statements
from rewriter.engine.rule import Edit, Example, Outcomes, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.sources.module import SourceModule
from rewriter.transforms.spellings import assignments_of
from rewriter.transforms.state.attributes import built_instances

CONFIG = "self.config = SimpleNamespace(scale=2.0, use_cache=True)"
IMPORT = "from types import SimpleNamespace"


@rule(
    Stage.HOIST,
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
    `_attn_implementation`, token ids, `vocab_size`, `use_cache` and the like, and any that the model's file assigns.
    The attribute has the field's name, with `config_` before it if that name is taken.
    At load time the field's current value is taken, and a later change of it has no effect on the model.
    """
    if subject.unit.source.owner is None or [parameter.arg for parameter in subject.node.args.args[:1]] != ["self"]:
        return
    lookups = [lookup for node in subject.find(ast.Attribute, ast.Call) if (lookup := _Lookup.at(node))]
    if not lookups or not can_set_up(subject.program, subject.unit):
        return
    assigned = _assigned_in(subject.unit.source.module)
    for lookup in lookups:
        field, node = lookup.field, lookup.node
        if field.startswith("_") or field in MUTABLE_CONFIG or {field, "*"} & assigned:
            continue
        if _is_whole_value(subject, lookup) and _is_safe_in_init(subject, lookup):
            own = f"self.{lookup.short_name}" if _is_free(subject, lookup) else lookup.attribute
            setup = statements("{own} = {lookup}", own=own, lookup=node)
            reason = f"`{field}` is looked up in the configuration on every call."
            yield Edit(node, reason, [Replace(node, own)], f"Freezes `config.{field}`.", [setup])


@dataclasses.dataclass(frozen=True)
class _Lookup:
    node: ast.expr
    field: str
    attribute: str
    """Where the result is kept if its short name is not free."""
    allows_missing: bool = False

    @property
    def short_name(self) -> str:
        return f"has_{self.field}" if self.attribute == f"self.config_has_{self.field}" else self.field

    @classmethod
    def at(cls, node: ast.expr) -> _Lookup | None:
        match node:
            case ast.Attribute(value=owner, attr=field, ctx=ast.Load()) if _is_own_config(owner):
                return cls(node, field, f"self.config_{field}")
            case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=str(field)), *rest]):
                if _is_own_config(owner) and field.isidentifier():
                    return cls._reflective(node, function, field, rest)
        return None

    @classmethod
    def _reflective(cls, node: ast.expr, function: str, field: str, rest: list[ast.expr]) -> _Lookup | None:
        match function, rest:
            case "hasattr", []:
                return cls(node, field, f"self.config_has_{field}", True)
            case "getattr", []:
                return cls(node, field, f"self.config_{field}")
            case "getattr", [ast.Constant(value=None | int() | float() as default)]:
                suffix = repr(default).lower().replace("-", "m").replace("+", "").replace(".", "_")
                return cls(node, field, f"self.config_{field}_or_{suffix}", True)
        return None


def _is_own_config(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "config" and is_name(node.value, "self")


def _is_whole_value(subject: Subject, lookup: _Lookup) -> bool:
    """Return whether it reads a setting, not a method or a nested configuration, and its long name is unused."""
    parent = subject.parent(lookup.node)
    is_opened = isinstance(parent, (ast.Attribute, ast.Subscript)) and parent.value is lookup.node
    is_called = isinstance(parent, ast.Call) and parent.func is lookup.node
    return not is_opened and not is_called and lookup.attribute not in subject.unit.source.module.text


def _is_free(subject: Subject, lookup: _Lookup) -> bool:
    """Return whether no other code or look-up has, sets or asks for an attribute of the short name."""
    name = lookup.short_name
    if name in PROBED_ATTRIBUTES or keyword.iskeyword(name):
        return False
    texts = [subject.unit.source.owner, *_relatives(subject)]
    for node in (node for text in texts if text is not None for node in ast.walk(text)):
        if (other := _Lookup.at(node)) is not None:  # type: ignore[arg-type]
            if other.short_name == name and other.attribute != lookup.attribute:
                return False
        elif name in _names_on_self(node):
            return False
    instances = built_instances(subject, subject.unit.receivers())
    # Base classes in other files are not read here, and may give a missing field another default.
    is_default = "_or_" in lookup.attribute and not all(hasattr(own.config, name) for own in instances)
    return not is_default and not any(hasattr(instance, name) for instance in instances)


def _relatives(subject: Subject) -> list[ast.ClassDef]:
    """Return the subclasses in the file, and for a rewrite of a file also the base classes."""
    source, resolver = subject.unit.source, subject.program.resolver
    classes = {function.owner for function in source.module.functions.values() if function.owner is not None}
    found = [cls for cls in classes if source.owner and source.owner.name in map(ast.unparse, cls.bases)]
    lineage = [] if resolver.is_live else [base for r in subject.unit.receivers() for base in resolver.lineage(r.cls)]  # type: ignore[attr-defined]
    return [*found, *(base.node for base in lineage if isinstance(base, TextClass))]


def _names_on_self(node: ast.AST) -> list[object]:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
            return [name]
        case ast.Call(args=[ast.Name(id="self"), ast.Constant(value=key), *_]):
            return [key]
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self")), args=[ast.Constant(value=key), *_]):
            return [key]
        case ast.ClassDef(body=body):
            return [*assigned_names(body)]
    return []


def _is_safe_in_init(subject: Subject, lookup: _Lookup) -> bool:
    """Return whether the look-up, moved to the end of `__init__`, cannot raise where `forward` would not have."""
    if subject.program.resolver.is_live:
        modules = built_instances(subject, subject.unit.receivers())
        return all(_has_plain_field(getattr(module, "config", None), lookup) for module in modules)
    is_setting = subject.value(lookup.node).only(Kind.STATIC | Kind.NONE)
    return is_setting and _init_keeps_config(subject) and (lookup.allows_missing or _always_runs(subject, lookup.node))


def _has_plain_field(config: Any, lookup: _Lookup) -> bool:
    if config is None or isinstance(getattr(type(config), lookup.field, None), property):
        return False
    try:
        return type(getattr(config, lookup.field)) in (bool, int, float, str, type(None))
    except AttributeError:
        return lookup.allows_missing
    except Exception:  # Some configurations raise errors of their own for a field that varies by layer.
        return False


def _init_keeps_config(subject: Subject) -> bool:
    source = subject.unit.source
    initialiser = initialiser_of(source)
    if initialiser is None or source.owner is None:
        return False
    if any(_is_own_config(target) for statement in initialiser.node.body for target, _ in assignments_of(statement)):
        return True
    is_pretrained = any("PreTrainedModel" in ast.unparse(base) for base in source.owner.bases)
    return is_pretrained and "super().__init__(config" in ast.unparse(initialiser.node)


def _always_runs(subject: Subject, node: ast.expr) -> bool:
    statement = subject.statement_of(node)
    if subject.node.name != "forward" or subject.parent(statement) is not subject.node:
        return False
    if any(isinstance(outer, (ast.IfExp, ast.BoolOp, ast.Lambda)) for outer in subject.ancestors(node)):
        return False
    return not any(jump.lineno < statement.lineno for jump in subject.find(ast.Return))


@functools.lru_cache(maxsize=64)
def _assigned_in(module: SourceModule) -> frozenset[str]:
    """Return the fields that the file assigns on anything called a configuration. `*` is a computed name."""
    found = set()
    for node in ast.walk(module.tree):
        match node:
            case ast.Attribute(value=owner, attr=field, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, name, _]):
                field = str(name.value) if isinstance(name, ast.Constant) else "*"
            case _:
                continue
        if "config" in ast.unparse(owner).lower():
            found.add(field)
    return frozenset(found)
