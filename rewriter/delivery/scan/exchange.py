"""Diagnostics for other programs: JSON, GitHub Actions annotations and SARIF."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rewriter
from rewriter.delivery.scan.diagnostic import Diagnostic
from rewriter.delivery.scan.terminal import shown_path
from rewriter.engine.registry import all_rules

JSON_VERSION = 1


def as_json(diagnostics: Sequence[Diagnostic]) -> str:
    rows = [vars(d) | {"path": shown_path(d.path), "excerpt": d.excerpt[1]} for d in diagnostics]
    return json.dumps({"version": JSON_VERSION, "diagnostics": rows}, indent=2) + "\n"


def as_github(diagnostics: Sequence[Diagnostic]) -> str:
    lines = []
    for d in diagnostics:
        place = {"file": shown_path(d.path), "line": d.line, "col": d.column, "endColumn": d.end_column}
        fields = {"title": f"rewriter ({d.rule})", **place}
        properties = ",".join(f"{key}={_escaped(str(value), '%:,')}" for key, value in fields.items())
        lines.append(f"::error {properties}::{_escaped(_message(d), '%')}\n")
    return "".join(lines)


def as_sarif(diagnostics: Sequence[Diagnostic], errors: Sequence[str] = ()) -> str:
    """Return a SARIF log. `errors` says which paths could not be scanned, and each starts with its path."""
    names = sorted({d.rule for d in diagnostics})
    driver = {"name": "trace-rewriter", "version": rewriter.__version__, "rules": list(map(_sarif_rule, names))}
    results = [_sarif_result(d, names.index(d.rule)) for d in diagnostics]
    run: dict[str, Any] = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    notifications = list(map(_sarif_notification, errors))
    run["invocations"] = [{"executionSuccessful": not errors, "toolExecutionNotifications": notifications}]
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _sarif_rule(name: str) -> dict[str, Any]:
    rule = all_rules().get(name)
    explanation = rule.explanation if rule else "The rewriter could not handle a function."
    summary = explanation.partition("\n")[0]
    return {"id": name, "shortDescription": _sarif_text(summary), "fullDescription": _sarif_text(explanation)}


def _sarif_text(text: str) -> dict[str, str]:
    """Double the braces, which SARIF keeps for placeholders, and escape what it would read as a link."""
    text = re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _sarif_artifact(name: str) -> dict[str, str]:
    path = Path(shown_path(name))
    uri = path.as_uri() if path.is_absolute() else urllib.parse.quote(path.as_posix(), errors="surrogateescape")
    return {"uri": uri}


def _sarif_notification(error: str) -> dict[str, Any]:
    path = re.split(r"(?::\d+)*: ", error, maxsplit=1)[0]
    location = {"physicalLocation": {"artifactLocation": _sarif_artifact(path)}}
    return {"level": "error", "message": _sarif_text(error), "locations": [location]}


def _sarif_result(d: Diagnostic, index: int) -> dict[str, Any]:
    region = {"startLine": d.line, "startColumn": d.column, "endLine": d.line, "endColumn": d.end_column}
    location = {
        "physicalLocation": {"artifactLocation": _sarif_artifact(d.path), "region": region},
        "logicalLocations": [{"fullyQualifiedName": d.function, "kind": "function"}],
    }
    return {
        "ruleId": d.rule,
        "ruleIndex": index,
        "level": "error" if d.blocks else "note",
        "message": _sarif_text(_message(d)),
        "locations": [location],
        "properties": {"fix": d.fix, "blocks": d.blocks},
    }


def _message(d: Diagnostic) -> str:
    return f"{d.message} Blocks {', '.join(d.blocks) or 'nothing'}; {d.fix}. {d.help}".rstrip()


def _escaped(text: str, reserved: str) -> str:
    return "".join(f"%{ord(c):02X}" if c in reserved or c in "\r\n" else c for c in text)
