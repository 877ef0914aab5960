"""Imports source that a test wrote, and the case files."""

import importlib.util
import itertools
import sys
import textwrap
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
_numbers = itertools.count()


def import_file(path, name=None):
    spec = importlib.util.spec_from_file_location(name or f"case_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_text(text, folder):
    path = Path(folder, f"written_{next(_numbers)}.py")
    path.write_text(textwrap.dedent(text))
    return import_file(path, path.stem)


def case_names(kind):
    return sorted(path.stem for path in (CASES / kind).glob("*.py"))


def load_case(kind, name):
    return import_file(CASES / kind / f"{name}.py")
