"""Scores this rewriter and onnx-diagnostic's `transform_method` on a folder of cases. Needs transformers 4.57.

python benchmarks/compare.py [FOLDER] [--names NAME...]

A case passes if the model exports, and the program gives the original's outputs on every call.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import inspect
import io
import sys
import types
import warnings
from pathlib import Path

import torch
from onnx_diagnostic.torch_export_patches.patch_module import transform_method

import rewriter

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from support.modules import import_file  # noqa: E402
from support.replay import assert_same  # noqa: E402


def transformed(model):
    """It takes one method at a time. Each that the case defines is offered, and kept as it is if that fails."""
    for module in model.modules():
        for name, method in vars(type(module)).items():
            if inspect.isfunction(method) and name[:2] != "__" and not method.__module__.startswith("torch."):
                with contextlib.suppress(Exception):
                    setattr(module, name, types.MethodType(transform_method(method).func, module))
    return model


def passes(case, tool):
    torch.manual_seed(0)
    model, calls = case.build(), case.calls()
    options = {"dynamic": getattr(case, "DYNAMIC_SHAPES", False), "bad_calls": getattr(case, "bad_calls", list)()}
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            assert_same(model, tool(copy.deepcopy(model)), calls, ["export"], **options)
    except BaseException as error:  # pytest reports a missing rejection with a type of its own
        if isinstance(error, KeyboardInterrupt):
            raise
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=TESTS / "cases" / "fixable")
    parser.add_argument("--names", nargs="*", help="default: the 40 cases that were written before the rules")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    names = args.names or Path(__file__).with_name("first_cases.txt").read_text().split()
    tools = {"stock": lambda model: model, "onnx-diagnostic": transformed, "trace-rewriter": rewriter.rewrite}
    cases = {name: import_file(args.folder / f"{name}.py") for name in names}
    for label, tool in tools.items():
        passed = [name for name, case in cases.items() if passes(case, tool)]
        print(f"{label}: {len(passed)} of {len(cases)}: {' '.join(passed)}", flush=True)


if __name__ == "__main__":
    main()
