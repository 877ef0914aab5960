"""All that is needed to rewrite a built model, as plain data: it is pickled with the model, and cached."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import sys
import types
from typing import Any

from rewriter.findings import Finding
from rewriter.sources.live import source_text

FORMAT = 2
"""Format 1 differs only in that it lacks the fields that have defaults, and its findings have no tier."""
EVERY_SUBMODULE = "*"
_UNNAMED: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class FunctionPlan:
    text: str
    """A module whose only definition is the function."""
    path: str
    runtime: str
    """The name by which the text refers to the runtime."""
    callees: tuple[str, ...]
    """Global and closure names whose functions may have to be replaced."""
    redirects: tuple[tuple[int, int, int, int], ...]
    """The spans of other expressions that give a function to call."""
    targets: tuple[str, ...]
    """Addresses of the replaced functions that those may give."""
    asks_for_class: bool = False
    """Whether it may use the exact class of a module, which then has to be the stock class."""
    checks_settings: bool = False

    def file_name(self, qualname: str) -> str:
        """Return the name under which tracebacks show the text."""
        return f"<rewritten {self.path}:{qualname} {digest(self.text)[:6]}>"

    def redirected(self, tree: ast.AST) -> list[ast.expr]:
        """Find the expressions of `redirects` in the parsed text."""
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)] if self.redirects else []
        return [n for n in nodes if (n.lineno, n.col_offset, n.end_lineno, n.end_col_offset) in self.redirects]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    functions: dict[str, FunctionPlan]
    """By `function_key`."""
    setups: dict[str, tuple[tuple[str, str], ...]]
    """For the address of a class, statements to run on each instance, and the runtime's name in each."""
    findings: tuple[Finding, ...]
    entries: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """For the address of a class through which torch.fx may enter, what its example inputs are like."""
    frozen: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """For the address of a class, each setting that the edits in its methods rest on, and the values it may have."""
    called: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """For the address of a class, the attributes that its lowered branches and loops use, or `EVERY_SUBMODULE`."""
    flags: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """Like `frozen`, for the settings that matter only in a submodule that such a branch or loop calls."""
    provisional: str = ""
    """The address of the model's class, if the plan rests on training or gradient checkpointing being off."""
    trials: tuple[tuple[str, str, str], ...] = ()
    """For each tracer that was tried, its name, the status and the details."""

    @functools.cached_property
    def as_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, sort_keys=True)

    @property
    def is_portable(self) -> bool:
        """Return whether another process can find all that it names."""
        addresses = [*self.setups, *(target for plan in self.functions.values() for target in plan.targets)]
        addresses += [*self.frozen, *self.called, *self.flags, self.provisional]
        return not any(address in _UNNAMED for address in addresses)

    def __deepcopy__(self, memo: Any) -> Plan:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_from_json, (self.as_json,)


@functools.lru_cache(maxsize=32)
def plan_from_json(text: str) -> Plan:
    """Read a plan. Pickles name this function, so it must not move."""
    data = json.loads(text)
    if data["format"] not in (1, FORMAT):
        raise ValueError(f"the model was rewritten by a newer trace-rewriter (format {data['format']})")
    return Plan(
        {key: FunctionPlan(**_tuples(fields)) for key, fields in data["functions"].items()},
        _tuples(data["setups"]),
        tuple(Finding(**_tuples(fields)) for fields in data["findings"]),
        trials=_tuples(data.get("trials", [])),
        provisional=data.get("provisional", ""),
        **{table: _tuples(data.get(table, {})) for table in ("entries", "frozen", "called", "flags")},
    )


def _tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _tuples(value) for key, value in data.items()}
    return tuple(map(_tuples, data)) if isinstance(data, list) else data


@functools.lru_cache(maxsize=128)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:20]


def function_key(function: types.FunctionType) -> str:
    """Name a function by the text of its file, so that a plan never applies to code it was not made for."""
    code = function.__code__
    return f"{code.co_qualname}:{code.co_firstlineno}:{digest(source_text(function))}"


def address_of(thing: Any) -> str:
    """Return a string from which `at_address` finds a function or a class again."""
    address = f"{thing.__module__}:{thing.__qualname__}"
    if thing.__module__ not in sys.modules or thing.__module__ == "__main__" or at_address(address) is not thing:
        address = f"{address}:{id(thing)}"
        _UNNAMED[address] = thing
    return address


def at_address(address: str) -> Any:
    """Return the function or class at an address, or `None` if there is nothing."""
    if address in _UNNAMED:
        return _UNNAMED[address]
    module, qualname, *_ = address.split(":")
    try:
        found: Any = sys.modules.get(module) or importlib.import_module(module)
    except ImportError:
        return None
    for name in qualname.split("."):
        found = inspect.getattr_static(found, name, None)
    return found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
