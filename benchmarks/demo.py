"""`make demo`: rewrite a tiny Llama with dynamic RoPE, show what changed, and measure it before and after."""

from __future__ import annotations

import copy
import sys
import sysconfig

import rewriter
from rewriter.loading import ModelSpec, load_model

DYNAMIC_ROPE = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


def main() -> int:
    print("A tiny Llama with random weights, whose RoPE frequencies change past position 16.\n", flush=True)
    original = load_model(ModelSpec("llama", DYNAMIC_ROPE))
    rewritten = rewriter.rewrite(copy.deepcopy(original))

    edits = [finding for finding in rewriter.report(rewritten).findings if finding.status == "fixed"]
    # Of the edits that unblock a tracer, show the ones behind RoPE in full.
    shown = [edit for edit in edits if edit.blocks and "rope" in f"{edit.path} {edit.function}".lower()] or edits
    for diff in dict.fromkeys(edit.diff for edit in shown):
        print(diff.replace(sysconfig.get_path("purelib") + "/", ""))
    print(f"{len(edits)} edits in all; rewriter.report(model) lists each.\n", flush=True)

    report = rewriter.check(original, rewritten, progress=lambda part: print(f"checking {part}", file=sys.stderr))
    print(f"\n{report}")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
