"""The manual's snippets run, and its links lead somewhere."""

import glob
import re
import shlex
from pathlib import Path

import pages
import pytest
import torch
from support.commands import model, run, write
from support.replay import assert_same, traced
from support.rule_examples import calls, models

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


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{n}.md" for n in "checker diffs packages serving torchax".split())]
)
def test_the_commands_that_need_a_model_are_accepted(page):
    assert [command_parser().parse_args(arguments) for arguments in commands(page)]


def test_the_example_rule_does_what_it_says(define, monkeypatch):
    import rewriter

    rule = define(snippets("docs/writing-rules.md")[0]).onnx_fmax
    source = rule.fixes[0].source()
    with pytest.raises(torch.onnx.OnnxExporterError, match="fmax"):
        traced("onnx", define(source).Model(), calls()[0])
    monkeypatch.setitem(all_rules(), rule.name, rule)
    text, findings = rewriter.rewrite_source(source, target="onnx")
    assert [(finding.rule, finding.status) for finding in findings] == [(rule.name, "fixed")]
    assert_same(*models(define, source, text), calls(), ["eager", "onnx"])


@pytest.mark.parametrize("page", ["architecture", "contributing", "writing-rules", "benchmarks"])
def test_the_files_that_a_page_for_contributors_names_exist(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", prose(ROOT / f"docs/{page}.md"))
    assert [path for path in named if not (ROOT / path).exists() and "onnx_fmax" not in path] == []


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"`.*?`", "", prose(page))):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_generated_pages_are_current():
    assert [path.name for path, text in pages.pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_each_miss_has_a_cause():
    assert "Not looked into" not in pages.render("measurements"), "add a row to benchmarks/pinned/causes.tsv"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
