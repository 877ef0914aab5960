"""`make bench`: the speed of rewritten models, as ratios within one process. PYTHONPATH picks the release.

python benchmarks/speed.py eager|compiled|generate MODEL...
python benchmarks/speed.py hand-edit       (transformers 4.48)
python benchmarks/speed.py experts         (transformers 4)
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import time
import types

import speed_models
import torch
import transformers
from harness.command import pin_ratio
from torch._inductor.utils import fresh_cache

import rewriter

COUNTS = ("million", "graphs", "recompiles")
STEPS = ("prefill", "decode step")


def paired(ours, theirs, rounds=40):
    """The median ratio of CPU times, over rounds that swap which goes first."""
    ratios = []
    for number in range(rounds + 2):
        seconds = {}
        for run in (ours, theirs) if number % 2 else (theirs, ours):
            start = time.process_time()
            run()
            seconds[run] = time.process_time() - start
        ratios.append(seconds[ours] / seconds[theirs])
    return statistics.median(ratios[2:])


def first_call(compiled, call):
    """CPU seconds, the C++ compiler's included, with an empty inductor cache."""
    with fresh_cache(delete=False):
        start = sum(os.times()[:4])
        compiled(**call)
        return sum(os.times()[:4]) - start


def show(name, measure, value):
    print(f"{transformers.__version__:8}{name:12}{measure:56}{value:.3g}", flush=True)
    if os.environ.get("PIN") and not measure.startswith(COUNTS):
        pin_ratio(transformers.__version__, name, measure, value)


def with_rewrite(name, **options):
    """The original and its rewrite. They share weights, so that both find the same ones in the CPU's caches."""
    original = speed_models.build(name, **options)
    shared = {id(parameter): parameter for parameter in original.parameters()}
    return original, rewriter.rewrite(copy.deepcopy(original, shared))


def eager(name):
    for tiny in (True, False):
        models = with_rewrite(name, tiny=tiny)[::-1]
        runs = [functools.partial(model, **speed_models.prompt(model)) for model in models]
        show(name, "eager, tiny" if tiny else "eager", paired(*runs, rounds=400 if tiny else 20))


def compiled(name, fullgraph):
    models = with_rewrite(name)[::-1]
    show(name, "million parameters", models[0].num_parameters() / 1e6)
    call, graphs = speed_models.prompt(models[0]), torch._dynamo.utils.counters["stats"]
    wanted = models[1](**call).logits
    ours, theirs = torch.compile(models[0], fullgraph=fullgraph), torch.compile(models[1])
    models[0](**call)
    seconds = first_call(ours, call)
    show(name, "graphs after the rewrite", count := graphs["unique_graphs"])
    torch.testing.assert_close(ours(**call).logits, wanted, rtol=1e-3, atol=1e-3)
    for seed in (1, 2, 3, 0):
        ours(**speed_models.prompt(models[0], seed))
    show(name, "recompiles on other values", graphs["unique_graphs"] - count)
    show(name, "first compile", seconds / first_call(theirs, call))
    show(name, "prefill", paired(lambda: ours(**call), lambda: theirs(**call), rounds=20))
    torch._dynamo.reset()  # torch 2.13 can crash while it explains why a call with other keywords is compiled anew.
    steps = [speed_models.decode_step(model) for model in models]
    if steps[0] is not None:
        show(name, "decode step", paired(lambda: ours(**steps[0]), lambda: theirs(**steps[1])))


def _select_frequencies(self, position_ids, device):
    """What a person would write for Phi-3."""
    limit = self.config.original_max_position_embeddings
    long, _ = self.rope_init_fn(self.config, device, seq_len=limit + 1)
    self.inv_freq = torch.where(position_ids.max() + 1 > limit, long, self.original_inv_freq.to(device))


def hand_edit():
    edited, rewritten = with_rewrite("phi3")
    rotary = edited.model.rotary_emb
    rotary._longrope_frequency_update = types.MethodType(_select_frequencies, rotary)
    ours, theirs, call = torch.compile(rewritten), torch.compile(edited), speed_models.prompt(edited)
    del call["attention_mask"]  # The edit leaves the branches on the mask alone.
    show("phi3", "first compile, over the hand edit", first_call(ours, call) / first_call(theirs, call))
    show("phi3", "prefill, over the hand edit", paired(lambda: ours(**call), lambda: theirs(**call)))


def _compiled_runs(model, fullgraph):
    """Yield a prefill and a decode step of the model, each compiled."""
    for call in (speed_models.prompt(model), speed_models.decode_step(model)):
        run = functools.partial(torch.compile(model, fullgraph=fullgraph), **call)
        run()
        yield run


def _seconds(run):
    """The time of a second call in a row, which finds the CPU's caches as the same model left them."""
    run()
    start = time.process_time()
    run()
    return time.process_time() - start


def _layers_for(count):
    return {"experts": count, "layers": 2 if count < 64 else 1}


def experts(count, dtype):
    original, rewritten = with_rewrite("mixtral", dtype=getattr(torch, dtype), **_layers_for(count))
    label = f"{count} experts, {dtype}"
    for mode in ("plain", "fullgraph"):
        torch._dynamo.reset()  # A fullgraph compile would reuse the code of the plain one.
        stock = dict(zip(STEPS, _compiled_runs(original, False), strict=True))
        ours = dict(zip(STEPS, _compiled_runs(rewritten, mode == "fullgraph"), strict=True))
        for step in STEPS:
            show("mixtral", f"{label}, {step}, {mode}", paired(ours[step], stock[step], rounds=20))
    for step, ratio in _over_grouped(ours, count, dtype):
        show("mixtral", f"{label}, {step}, over transformers 5", ratio)


def _over_grouped(runs, count, dtype):
    """transformers 5 cannot run in this process, so a child times its grouped experts, in turn with `runs`."""
    command = [sys.executable, __file__, "grouped", "--experts", str(count), "--dtype", dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": ""}, **pipes) as child:

        def theirs(step):
            print(step, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        for step, run in runs.items():
            yield step, statistics.median([_seconds(run) / theirs(step) for _ in range(15)])


def grouped(count, dtype):
    """Print the time of each step that standard input names."""
    model = speed_models.build("mixtral", dtype=getattr(torch, dtype), **_layers_for(count))
    runs = dict(zip(STEPS, _compiled_runs(model, False), strict=True))
    for step in sys.stdin:
        print(_seconds(runs[step.strip()]), flush=True)


def generate(name):
    """Stock's decode step is compiled with its graph breaks."""
    runs = []
    for model, fullgraph in zip(with_rewrite(name)[::-1], (True, False), strict=True):
        config = transformers.CompileConfig(fullgraph=fullgraph, mode=None)
        config._compile_all_devices = True
        options = {"cache_implementation": "static", "compile_config": config, "do_sample": False}
        ids = speed_models.prompt(model)["input_ids"][:, :16]
        runs.append(functools.partial(model.generate, ids, min_new_tokens=24, max_new_tokens=24, **options))
    torch.testing.assert_close(runs[0](), runs[1]())
    show(name, "generate", paired(*runs, rounds=8))


def warm_up():
    """Pay for inductor's imports and its probes of the compiler, which would fall on the first model."""
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32).eval()
    first_call(torch.compile(lambda x: layer(x.sin()).softmax(-1)), {"x": torch.ones(4, 32)})
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("eager", "compiled", "generate", "hand-edit", "experts", "grouped"))
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(speed_models.MODELS))
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for experts")
    parser.add_argument("--fullgraph", action="store_true", help="compile the rewritten model with fullgraph=True")
    args = parser.parse_args()
    if unknown := set(args.models) - set(speed_models.MODELS):
        parser.error(f"unknown model {unknown.pop()!r}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._inductor.config.compile_threads = 1
    transformers.logging.set_verbosity_error()
    for name in args.models if args.measure in ("eager", "compiled", "generate") else ():
        if args.measure != "compiled":
            (eager if args.measure == "eager" else generate)(name)
        else:
            warm_up()
            compiled(name, args.fullgraph)
    if args.measure == "hand-edit":
        warm_up()
        hand_edit()
    elif args.measure in ("experts", "grouped"):
        (experts if args.measure == "experts" else grouped)(args.experts, args.dtype)


if __name__ == "__main__":
    main()
