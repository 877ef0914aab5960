"""The first compile under inductor: a rewritten tiny model with `fullgraph=True`, over stock with its graph breaks.

Each side has a process of its own and an empty cache. Times are CPU seconds, the C++ compiler's included.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os

import torch
from harness import tiny
from harness.command import pin_ratio
from harness.judge import Flat, mismatch, tensors_in
from torch._inductor.utils import fresh_cache

import rewriter


def seconds_to_compile(name: str, is_rewritten: bool) -> float:
    torch.set_grad_enabled(False)
    torch._inductor.config.compile_threads = 1
    (original, calls), (model, _) = tiny.build(name), tiny.build(name)
    wanted = [Flat(original, calls[0])(*tensors_in(call)) for call in calls]
    if is_rewritten:
        rewriter.rewrite(model, calls[0], target="compile")
    with fresh_cache():
        torch.compile(lambda x: x.sin() + 1)(torch.ones(4))  # The compiler's own start-up.
        compiled, start = torch.compile(Flat(model, calls[0]), fullgraph=is_rewritten), sum(os.times()[:4])
        for call, outputs in zip(calls, wanted, strict=True):
            if fault := mismatch(compiled(*tensors_in(call)), outputs, 1e-3):
                raise AssertionError(f"{name}: {fault}")
        return sum(os.times()[:4]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="as for the zoo. TYPE+many_experts has 64 experts")
    for name in parser.parse_args().names:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            stock, rewritten = (pool.apply(seconds_to_compile, (name, side)) for side in (False, True))
        print(f"{tiny.transformers.__version__:8}{name:24}first compile {rewritten / stock:.2f}", flush=True)
        if os.environ.get("PIN"):
            pin_ratio(tiny.transformers.__version__, name, "first compile, tiny", rewritten / stock)


if __name__ == "__main__":
    main()
