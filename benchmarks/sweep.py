"""Rewrites every modeling file of the installed transformers, and counts what goes wrong.

python benchmarks/sweep.py [--every N] [--jobs N] [--again]

A file fails on a crash, if its output does not import where the original does, or on an `internal` finding, which
includes that the last pass over the output still changed it.
Each output is imported under its own name, in one process for all. PYTHONPATH picks the release.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import gc
import importlib
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import rewriter

PACKAGE = Path(importlib.util.find_spec("transformers").origin).parent


def rewrite_file(path, again):
    """The rewritten text, if it differs, and the faults."""
    gc.set_threshold(200_000, 10, 10)
    text = path.read_text("utf-8")
    try:
        first = rewriter.rewrite_source(text, path)
        second = rewriter.rewrite_source(first.text, path) if again and first.text != text else first
    except Exception as error:
        return None, [f"crash: {type(error).__name__}: {error}"]
    faults = {f"internal: {f.function}: {f.reason}" for f in first.findings + second.findings if f.rule == "internal"}
    if second.text != first.text:
        edits = {f"{f.rule} in {f.function}" for f in second.findings if f.status == "fixed" and f.path == str(path)}
        faults.add(f"second pass: {', '.join(sorted(edits))}")
    return None if first.text == text else first.text, sorted(faults)


def import_fault(path, text, folder):
    name = ".".join(["transformers", *path.relative_to(PACKAGE).with_suffix("").parts])
    copy = Path(folder, "transformers", path.relative_to(PACKAGE))  # transformers reads a model's name from its path.
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(text, "utf-8")
    spec = importlib.util.spec_from_file_location(name, copy)
    earlier, sys.modules[name] = sys.modules.get(name), importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
        return None
    except Exception as error:
        del sys.modules[name]
        try:
            earlier or importlib.import_module(name)
        except Exception:
            return None  # The original needs a package that is not installed.
        return f"import: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--every", type=int, default=1, help="take every Nth file")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--again", action="store_true", help="also give each output to the rewriter anew")
    args, start = parser.parse_args(), time.perf_counter()
    files = [path for path in sorted(PACKAGE.glob("models/*/modeling_*.py")) if "_tf_" not in path.name][:: args.every]
    outputs, failed = {}, set()
    with concurrent.futures.ProcessPoolExecutor(args.jobs) as pool:
        results = pool.map(rewrite_file, files, [args.again] * len(files))
        for count, (path, (text, faults)) in enumerate(zip(files, results, strict=True), 1):
            outputs |= {} if text is None else {path: text}
            failed |= {path} if faults else set()
            for fault in faults:
                print(f"[{count}/{len(files)}] {path.name}: {fault}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for path, text in outputs.items():
            if fault := import_fault(path, text, folder):
                failed.add(path)
                print(f"{path.name}: {fault}", flush=True)
    version, seconds = importlib.import_module("transformers").__version__, time.perf_counter() - start
    print(f"{version}: {len(files)} files, {len(outputs)} changed, {len(failed)} failed, in {seconds:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
