"""The manual's snippets run, and its links lead somewhere."""

import glob
import re
import shlex
from pathlib import Path

import pytest
from support.commands import model, run, write

from rewriter.cli import command_parser
from rewriter.engine.registry import all_rules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/load-time.md", "docs/files.md"])
def test_snippets_run(page, define):
    assert [define(snippet) for snippet in snippets(page)]


def commands(page):
    """The arguments of each `rewriter` command that the page shows, up to a redirection."""
    lines = re.findall(r"^(?:\$ )?rewriter ([^>\n]*)", (ROOT / page).read_text().replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_commands_that_need_no_model_run(tmp_path, monkeypatch, capsysbinary):
    source = model("if x.sum() > 0:\n    x = x + 1\nreturn x")
    write(tmp_path, dict.fromkeys(["model.py", "modeling_mine.py", "src/layers.py"], source))
    monkeypatch.chdir(tmp_path)
    for arguments in commands("docs/files.md"):
        assert run(capsysbinary, *(found for word in arguments for found in glob.glob(word) or [word])).status == 0
    assert "rt." in (tmp_path / "modeling_traceable.py").read_text() == (tmp_path / "src/layers.py").read_text()
    shown = run(capsysbinary, *commands("docs/scan.md")[0]).out
    assert shown.partition("\n")[0] in (ROOT / "docs/scan.md").read_text()


@pytest.mark.parametrize("page", ["docs/checker.md", "docs/diffs.md", "docs/packages.md"])
def test_the_commands_that_need_a_model_are_accepted(page):
    assert [command_parser().parse_args(arguments) for arguments in commands(page)]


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
