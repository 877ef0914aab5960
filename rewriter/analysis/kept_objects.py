"""State that no rule can keep: in a container, a global variable or a plain object, or written to a module unseen.

A place holds state if a call writes data there, and reads it before it has set it anew.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

from rewriter.analysis.object_events import Event, Path, events_of, receivers_of
from rewriter.analysis.program import Program, Unit
from rewriter.analysis.references import is_module
from rewriter.analysis.values import Place


@dataclasses.dataclass(frozen=True)
class Kept:
    place: Place
    """The write, or the call that passes the object to the function that writes."""
    text: str
    is_container: bool


def kept_objects(program: Program) -> list[Kept]:
    if "kept objects" not in program.memo:
        found = [kept for unit in _roots(program) for kept in _kept_by(program, unit)]
        program.memo["kept objects"] = list(dict.fromkeys(found))
    return program.memo["kept objects"]


def _roots(program: Program) -> list[Unit]:
    return [unit for unit, _ in program.analysed() if unit.is_root or not unit.callers]


def is_read_from_outside(program: Program, module: Any, name: str) -> bool:
    """Return whether the first use of a module's attribute in a call is a read by another module."""
    others = [unit.source for unit, facts in program.analysed() if module not in receivers_of(unit, facts)]
    texts = ("".join(source.module.lines[source.node.lineno - 1 : source.node.end_lineno]) for source in others)
    return any(name in text for text in texts) and (module, name) in _read_from_outside(program)


def _read_from_outside(program: Program) -> set[tuple[Any, str]]:
    if "read from outside" not in program.memo:
        first: dict[tuple[Unit, Any, str], Event] = {}
        for unit in _roots(program):
            for event in events_of(program, unit, with_reads=True):
                if event.path.steps and is_module(event.path.root):
                    step = event.path.steps[0]  # `.name`
                    first.setdefault((unit, event.path.root, step[1:]), event)
        early = [key for key, event in first.items() if event.kind == "read" and not event.is_inside]
        program.memo["read from outside"] = {(module, name) for _, module, name in early}
    return program.memo["read from outside"]


def _kept_by(program: Program, unit: Unit) -> Iterator[Kept]:
    if not any(map(_is_lasting_write, events_of(program, unit, with_reads=False))):
        return
    events = events_of(program, unit, with_reads=True)
    restored = [event.path for event in events if event.kind == "restore"]
    for write in filter(_is_lasting_write, events):
        if any(path.holds(write.path) for path in restored):
            continue
        written: list[Path] = []
        for event in events:
            if event.kind in ("set", "keep"):
                written.append(event.path)
            elif event.kind == "read" and write.path.overlaps(event.path):
                if not any(path.holds(write.path) for path in written) and write.place is not None:
                    yield Kept(write.place, write.path.text, any(step.startswith("[") for step in write.path.steps))
                break


def _is_lasting_write(event: Event) -> bool:
    root = event.path.root
    if event.kind not in ("keep", "add") or isinstance(root, ast.arg):
        return False
    return isinstance(root, str) or len(event.path.steps) > 1 or event.is_hidden or not event.is_inside
