"""Runs every command and code block of the README and the guides, in order, as a reader would.

The functions that docs/serving.md defines are called in tests/end_to_end/test_serving.py.
"""

import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import git

pytestmark = pytest.mark.guides
ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```(python|sh|console|diff)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(language, text):
    """Each command of a block, with the lines of output that the page shows for it."""
    text = text.replace("\\\n", "")
    parts = re.split(r"(?m)^\$ ", text)[1:] if language == "console" else text.splitlines()
    return [(part.splitlines()[0], part.splitlines()[1:]) for part in parts]


def follow(page, folder):
    """Returns all that was printed. pip installs into a folder of its own, and takes the dependencies as they are."""
    site = folder.with_name("site")
    environment = os.environ | {"PYTHONPATH": str(site)}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])

    def run(command, status=0):
        done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout + done.stderr

    printed = ""
    for language, group in itertools.groupby(blocks(page), key=lambda block: block[0]):
        text = "\n".join(text for _, text in group)
        if language == "python":
            (script := folder.with_name("guide.py")).write_text(text)
            printed += run(f"python {script}")
        elif language != "diff":
            for command, shown in commands(language, text):
                command = command.replace("make test", "make --dry-run test")  # CI runs that one.
                command = command.replace("pip install", f"pip install --no-deps --target {site}")
                printed += run(command.replace("make ", f"make -C {ROOT} ", 1), status=int("exits with 1" in command))
                assert [line for line in shown if line not in printed] == [], printed
    return printed


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_the_readme(folder):
    for name in git(ROOT, "ls-files", text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    assert dict(blocks("README.md"))["diff"] in follow("README.md", folder)


@pytest.mark.parametrize("page", ["compile", "serving", "torchax", "packages"])
def test_a_guide(page, folder):
    assert follow(f"docs/{page}.md", folder)


def test_the_guide_to_patches(folder):
    installed = Path(importlib.util.find_spec("transformers").origin).parent
    shutil.copytree(installed, folder / "src/transformers", ignore=shutil.ignore_patterns("__pycache__"))
    git(folder, "init", "-q")
    follow("docs/diffs.md", folder)
    assert "torch.export" in (folder / "pr.md").read_text() and (folder / "experts.patch").read_text()
    (added,) = folder.glob("tests/**/test_*.py")
    command = [sys.executable, "-m", "pytest", "-q", added]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder / "src")}, check=True)
