"""The manual's snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from rewriter.engine.registry import all_rules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/load-time.md", "docs/files.md"])
def test_snippets_run(page, define):
    assert [define(snippet) for snippet in snippets(page)]


def test_the_example_rule_does_what_it_says(define, monkeypatch):
    import rewriter

    rule = define(snippets("docs/writing-rules.md")[0]).negative_method
    monkeypatch.setitem(all_rules(), rule.name, rule)
    assert "return -x.abs()\n" in rewriter.rewrite_source(rule.fixes[0].source()).text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
