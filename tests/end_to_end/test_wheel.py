"""A wheel and an install from git hold all of the product, and work outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.commands import git

ROOT = Path(__file__).parents[2]
HOMES = {"rewriter": "rewriter", "transforms": "rewriter/transforms", "templates": "rewriter/templates"}
MODEL = "class Gate:\n    def forward(self, x):\n        return x / 255 if x.max() > 1 else x\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files that a build needs."""
    root = tmp_path_factory.mktemp("source")
    for folder in HOMES:
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, root)
    git(root, "init")
    git(root, "add", ".")
    git(root, "-c", "user.name=tests", "-c", "user.email=tests@localhost", "commit", "-m", "all")
    return root


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps"], check=True)


def assert_rewrites_a_file(site):
    script = "import rewriter.transforms as t, rewriter.cli as c; print(t.__file__); c.main(['rewrite', '-'])"
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", script], input=MODEL, cwd=site.parent, env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith(str(site)) and "rt.tensor_where(" in done.stdout


def test_the_wheel_is_complete_and_rewrites_a_file(source, tmp_path):
    files = git(source, "ls-files", *HOMES).decode().split()
    wanted = {HOMES[folder] + slash + rest for folder, slash, rest in (file.partition("/") for file in files)}
    pip("wheel", "-w", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        wheel.extractall(tmp_path / "site")
    assert_rewrites_a_file(tmp_path / "site")


def test_an_install_from_git_rewrites_a_file(source, tmp_path):
    pip("install", "--no-compile", "--target", tmp_path / "site", f"git+{source.as_uri()}")
    assert_rewrites_a_file(tmp_path / "site")
