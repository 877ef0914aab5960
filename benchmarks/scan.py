"""Measures `rewriter scan` on the installed transformers: speed, recall, and a sample from which to judge precision.

python benchmarks/scan.py speed                    # against one libcst parse and visit of the same files
python benchmarks/scan.py recall BASELINE.json     # {model: {tracer: "fail FILE:LINE ..."}} from a run of stock models
python benchmarks/scan.py sample [--seed N]        # 100 random findings, with their code, to be read
python benchmarks/scan.py precision                # from the labels in scan_labels.json

With `--corpus`, `sample` and `precision` read the model code of the libraries that `make corpus` installs.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGE = Path(importlib.util.find_spec("transformers").origin).parent
FILES = sorted(str(path) for path in PACKAGE.glob("models/*/modeling_*.py") if "_tf_" not in path.name)
LABELS = Path(__file__).with_name("scan_labels.json")
CORPUS = Path(__file__).parent.parent / ".venv" / "corpus"
CORPUS_FOLDERS = (
    *("diffusers/models", "diffusers/schedulers", "timm/models", "timm/layers", "torchaudio/models"),
    *("sentence_transformers", "peft/tuners", "torch_geometric/nn", "vector_quantize_pytorch"),
)
LIBCST = "import sys, libcst as c\nfor f in sys.argv[1:]: c.parse_module(open(f, 'rb').read()).visit(c.CSTVisitor())"
TRACERS = ("compile", "export")
SCAN = ["-m", "rewriter", "scan", "--format", "json", "--follow-imports"]


def timed(label, arguments, **environment):
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(done.stderr)
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    wall, peak = time.perf_counter() - start, after.ru_maxrss / 1024
    print(
        f"{label}: {wall:.1f} s, {used:.1f} CPU s, largest process so far {peak:.0f} MB", file=sys.stderr, flush=True
    )
    return done.stdout


def diagnostics(args, files=FILES):
    text = args.saved.read_text() if args.saved else timed("scan", [*SCAN, *files])
    rows = json.loads(text)["diagnostics"]
    return [row | {"place": f"{short_path(args, Path(row['path']))}:{row['line']}"} for row in rows]


def short_path(args, path):
    is_in_corpus = args.corpus and path.resolve().is_relative_to(CORPUS.resolve())
    return path.resolve().relative_to(CORPUS.resolve()) if is_in_corpus else path.name


def speed(args):
    files = FILES[:: args.every]
    print(f"{len(files)} files, {sum(Path(file).read_bytes().count(10) for file in files):,} lines")
    with tempfile.TemporaryDirectory() as folder:
        text = timed("scan, empty cache", [*SCAN, *files], REWRITER_CACHE_DIR=folder)
        timed("scan, full cache", [*SCAN, *files], REWRITER_CACHE_DIR=folder)
    if args.saved:
        args.saved.write_text(text)
    timed("libcst parse and visit", ["-c", LIBCST, *files])


def recall(args):
    verdicts = [row.get(tracer, "") for row in json.loads(args.baseline.read_text()).values() for tracer in TRACERS]
    places = {words[1]: verdict for verdict in verdicts if (words := verdict.split())[:1] == ["fail"]}
    blamed = {place: verdict for place, verdict in places.items() if ".py:" in place}
    names = {place.partition(":")[0] for place in blamed}
    files = [str(path) for path in sorted(PACKAGE.glob("models/**/modeling_*.py")) if path.name in names]
    found = {row["place"] for row in diagnostics(args, files)}
    for place in sorted(set(blamed) - found):
        print("missed:", blamed[place][5:120])
    print(f"{len(found & set(blamed))} of {len(blamed)} blamed lines")


def drawn(args):
    """Each place has its own lot, so a change of the rules leaves most of the sample, and its labels, as they are."""
    rows = diagnostics(args, [str(CORPUS / folder) for folder in CORPUS_FOLDERS] if args.corpus else FILES)
    return sorted(rows, key=lambda row: random.Random(f"{args.seed} {row['place']}").random())[:100]


def sample(args):
    for row in drawn(args):
        lines = Path(row["path"]).read_text().split("\n")
        print(f"{row['place']} {row['rule']} in {row['function']}: {row['message']}")
        print("\n".join(lines[max(row["line"] - 1 - args.context, 0) : row["line"]]), end="\n\n")


def precision(args):
    labels = json.loads(LABELS.read_text())["labels"]
    verdicts = [labels.get(row["place"]) for row in drawn(args)]
    print(f"{verdicts.count('blocker')} of {len(verdicts)} are blockers (model-labelled)")
    print(f"{verdicts.count(None)} have no label yet")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (speed, recall, sample, precision)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("baseline", nargs="?", type=Path)
    parser.add_argument("--saved", type=Path, help="the scan's JSON: `speed` writes it, and the others read it")
    parser.add_argument("--every", type=int, default=1, help="for `speed`: take every Nth file")
    parser.add_argument("--corpus", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--context", type=int, default=6, help="lines to show above each sampled finding")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments)
