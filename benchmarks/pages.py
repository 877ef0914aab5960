"""Writes the pages of the manual that hold figures, from `benchmarks/pinned`, and those of rules and helpers."""

from __future__ import annotations

import ast
import collections
import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
from harness import rows
from harness.rows import Row

from rewriter.manual import manual
from rewriter.runtime.aliases import ALIASES
from rewriter.runtime.names import HOMES

ROOT = Path(__file__).parents[1]
PAGES = ("measurements", "performance", "models", "helpers")
RELEASES = ("5.27.1", "4.57.6")
HEADLINE = re.compile(r"(?<=<!-- make docs writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)
Table = dict[str, Row]


def table(name: str) -> Table:
    found = rows.read(rows.PINNED / f"{name}.tsv")
    if not found:
        raise LookupError(f"no rows are pinned in {name}.tsv")
    return found


def failing(found: Table, column: str) -> list[str]:
    return [name for name, row in found.items() if row.get(column) not in ("ok", "n/a")]


def only(found: Table, names: Iterable[str]) -> Table:
    """Select rows. One that was not measured has no cells, and so counts as a miss."""
    return {name: found.get(name, {}) for name in names}


def count(found: Table, column: str, verdict: str = "ok") -> int:
    return sum(row.get(column) == verdict for row in found.values())


def score(found: Table, column: str) -> str:
    return f"{count(found, column)} of {len(found) - count(found, column, 'n/a')}"


def libraries(found: Table) -> dict[str, list[str]]:
    grouped = collections.defaultdict(list)
    for name in found:
        grouped[name.partition(".")[0]].append(name)
    return grouped


def misses(benchmark: str, tables: Mapping[str, Table], columns: Sequence[str]) -> str:
    """Return a table of every cell that is not `ok`, grouped by its cause in `causes.tsv`."""
    causes = [row for row in table("causes").values() if benchmark in row["benchmarks"].split()]
    groups: dict[str, list[tuple[str, str, str]]] = collections.defaultdict(list)
    for release, found in tables.items():
        for column in columns:
            for name in failing(found, column):
                cause = _cause(causes, name, column) if column in found[name] else "Not run, and counted as a miss"
                groups[cause].append((name, release, column))
    lines = ["| Models | Tracers | Cause |", "|---|---|---|"]
    for cause, cells in groups.items():
        tracers = dict.fromkeys(column for _, _, column in cells)
        lines.append(f"| {_models(cells, list(tables))} | {', '.join(tracers)} | {cause} |")
    return "\n".join(lines)


def _models(cells: Sequence[tuple[str, str, str]], releases: Sequence[str]) -> str:
    """List the models that miss on every release, and then those that miss on one."""
    missing = {release: {name for name, own, _ in cells if own == release} for release in releases}
    common = set.intersection(*missing.values())
    groups = {"": common} | {f"on {release}: ": names - common for release, names in missing.items()}
    return "; ".join(label + ", ".join(sorted(names)) for label, names in groups.items() if names)


def _cause(causes: Sequence[Row], name: str, column: str) -> str:
    for row in causes:
        is_named = any(fnmatch.fnmatch(name, pattern) for pattern in row["models"].split())
        if is_named and column in row.get("tracers", column).split():
            return row["cause"]
    return "Not looked into"


def figures(name: str) -> str:
    """Return a table of `benchmarks/pinned/figures` as Markdown."""
    found = table(f"figures/{name}")
    columns = [column for column in next(iter(found.values())) if column != rows.SOURCE]
    lines = [["Measure", *(column.capitalize() for column in columns)], ["---"] * (len(columns) + 1)]
    lines += [[measure, *(row.get(column, "") for column in columns)] for measure, row in found.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(release: str, model: str, measure: str) -> str:
    return table("speed").get(f"{release} {model}: {measure}", {}).get("ratio", "")


def span(*patterns: str) -> str:
    """Return the least and the greatest of the ratios whose measure matches a pattern."""
    found = [
        float(row["ratio"])
        for name, row in table("speed").items()
        if any(fnmatch.fnmatch(name.partition(": ")[2], pattern) for pattern in patterns)
    ]
    return f"{min(found):.2f} to {max(found):.2f}"


def change(before: Row, after: Row, column: str) -> str:
    old, new = before.get(column), after.get(column, "")
    return new if old in (None, new) or not new else f"{old} → {new}"


def helpers(part: str) -> Iterator[tuple[str, str, str]]:
    """Yield each helper of one part of the runtime: its name, its released name if that differs, and its summary."""
    released = {current: former for former, current in ALIASES.items()}
    for name, home in sorted(HOMES.items()):
        if home.startswith(f"{part}."):
            path = ROOT / "rewriter/runtime" / f"{home.replace('.', '/')}.py"
            yield name, released.get(name, ""), _summary(ast.parse(path.read_text("utf-8")).body, name)


def _summary(body: list[ast.stmt], name: str) -> str:
    for statement, following in zip(body, [*body[1:], None], strict=True):
        match statement, following:
            case (ast.FunctionDef() | ast.ClassDef(), _) if statement.name == name:
                text = ast.get_docstring(statement) or ""
            case (ast.Assign([ast.Name(bound)]) | ast.AnnAssign(ast.Name(bound)), ast.Expr(ast.Constant(text))):
                if bound != name:
                    continue
            case _:
                continue
        return text.partition("\n")[0].replace("|", "\\|")
    raise LookupError(f"the helper {name} has no docstring")


def render(name: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    functions = (table, failing, only, count, score, libraries, misses, figures, ratio, span, change, helpers)
    values = {function.__name__: function for function in functions}
    return environment.get_template(f"{name}.md.j2").render(values, releases=RELEASES)


def pages() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    readme = HEADLINE.sub(lambda _: render("headline"), (ROOT / "README.md").read_text("utf-8"))
    return {ROOT / "README.md": readme} | {ROOT / f"docs/{name}.md": render(name) for name in PAGES}


if __name__ == "__main__":
    for path, text in (pages() | {ROOT / "docs/rules.md": manual()}).items():
        path.write_text(text, "utf-8")
