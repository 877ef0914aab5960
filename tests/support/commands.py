"""Runs the command line in the test's own process, on small trees of source files."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from rewriter.cli import main

HEADER = "import torch\nfrom torch import nn\n"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(capture, *arguments):
    """`capture` is pytest's `capsysbinary`."""
    status = main([str(argument) for argument in arguments])
    return Result(status, *(text.decode(errors="surrogateescape") for text in capture.readouterr()))


def model(body, name="Model", header=HEADER, init="", signature="x"):
    """A module whose one model has `body` as its forward pass."""
    init, body = (textwrap.indent(textwrap.dedent(code).strip("\n"), " " * 8) for code in (init, body))
    setup = f"    def __init__(self):\n        super().__init__()\n{init}\n\n" if init else ""
    return f"{header}\n\nclass {name}(nn.Module):\n{setup}    def forward(self, {signature}):\n{body}\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(root, *arguments, **options):
    return subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True, **options).stdout


def run_module(module, *arguments):
    """The output of one of these support modules, run in a process of its own."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", f"support.{module}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    return done.stdout
