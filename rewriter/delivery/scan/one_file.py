"""Scans the models of one file, and all that their forward passes reach."""

from __future__ import annotations

import dataclasses
import re

from rewriter.analysis.text_program import TextProgram
from rewriter.analysis.text_resolver import analyse_text
from rewriter.delivery.scan.diagnostic import Diagnostic
from rewriter.engine.driver import survey
from rewriter.engine.options import Options
from rewriter.errors import UsageError
from rewriter.jax_source.driver import jax_outcomes
from rewriter.sources.library import read_module

_MAY_HOLD_MODELS = re.compile(r"\b(?:forward|torch|jax|flax|trax)\b")


@dataclasses.dataclass(frozen=True)
class FileScan:
    diagnostics: tuple[Diagnostic, ...] = ()
    """In the file, and in the helpers that it reaches."""
    has_entries: bool = False
    consulted: tuple[str, ...] = ()
    """The other paths on which the result depends."""
    error: str = ""


def scan_file(path: str, options: Options, everything: bool) -> FileScan:
    try:
        module = read_module(path)
        if not everything and not _MAY_HOLD_MODELS.search(module.text):
            return FileScan()
        program = analyse_text([module], everything)
    except UsageError as error:
        return FileScan(error=str(error))
    except RecursionError:
        return FileScan(error=f"{path}: nested too deeply")
    programs = list(program.with_summaries())
    found = {diagnostic for part in programs for diagnostic in _diagnostics(part, options)}
    found |= {Diagnostic.of(f, o.unit.source) for o in jax_outcomes(program, options) for f in o.findings}
    consulted = {path for part in programs for path in part.resolver.library.consulted}  # type: ignore[attr-defined]
    return FileScan(tuple(sorted(found)), bool(program.units or program.jax_modules), tuple(sorted(consulted)))


def _diagnostics(program: TextProgram, options: Options) -> list[Diagnostic]:
    if (key := ("diagnostics", options)) not in program.memo:
        units = list(program.units.values())
        program.memo[key] = [Diagnostic.of(f, unit.source) for unit in units for f in survey(program, unit, options)]
    return program.memo[key]
