"""The code of docs/serving.md: what it exports serves requests in a process without the rewriter."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.serving
_, EXPORT, MODELS, SERVE, IMAGES, AHEAD = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.DOTALL
)
NEW_TOKENS = 6


def request(name, batch, length):
    ids = torch.randint(3, 127, (2 if name == "vision" else batch, length))
    if name != "vision":
        return {"input_ids": ids}
    ids[:, 1:5] = 127
    return {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8)}


def run_without_rewriter(code, requests, folder):
    """`code` turns `requests` into `results`."""
    torch.save(requests, folder / "requests.pt")
    start = "import sys, torch\nsys.modules['rewriter'] = None\nrequests = torch.load('requests.pt')\n"
    subprocess.run([sys.executable, "-c", f"{start}{code}\ntorch.save(results, 'results.pt')"], cwd=folder, check=True)
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("format", ["pt2", "onnx"])
@pytest.mark.parametrize("name", ["checkpoint", "experts", "vision"])
def test_three_requests_get_the_tokens_of_eager_mode(name, format, define, tmp_path):
    guide = define(EXPORT + MODELS)
    torch.manual_seed(0)
    model = getattr(guide, name)().eval()
    requests = [request(name, *sizes) for sizes in ((2, 25), (3, 20), (2, 13))]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    wanted = [copy.deepcopy(model).generate(**inputs, **options)[:, -NEW_TOKENS:] for inputs in requests]
    guide.export(model, tmp_path, format, **request(name, 2, 30))
    code = f"{SERVE}\nprograms = load('.')\nresults = [generate(*programs, {NEW_TOKENS}, **r) for r in requests]"
    torch.testing.assert_close(run_without_rewriter(code, requests, tmp_path), wanted)


def test_a_saved_program_that_returns_the_logits_takes_any_number_of_images(define, tmp_path):
    guide = define(EXPORT + MODELS + IMAGES)
    torch.manual_seed(0)
    model, example = guide.vision().eval(), request("vision", 2, 25)
    requests = [{name: value.repeat_interleave(n, 0) for name, value in example.items()} for n in (2, 3)]
    wanted = [copy.deepcopy(model)(**inputs).logits.detach() for inputs in requests]
    torch.export.save(guide.export_logits(model, **example), tmp_path / "model.pt2")
    code = "run = torch.export.load('model.pt2').module()\nresults = [run(*r.values()).detach() for r in requests]"
    torch.testing.assert_close(run_without_rewriter(code, requests, tmp_path), wanted, rtol=1e-4, atol=1e-4)


def test_the_mixture_of_experts_runs_as_an_aotinductor_package(define, tmp_path):
    guide = define(EXPORT + MODELS + AHEAD)
    torch.manual_seed(0)
    model = guide.experts().eval()
    requests = [torch.randint(3, 127, sizes) for sizes in ((2, 25), (3, 4))]
    wanted = [model(ids).logits.detach() for ids in requests]
    guide.compile_ahead(model, str(tmp_path / "model.pt2"), torch.randint(3, 127, (2, 9)))
    code = "run = torch._inductor.aoti_load_package('model.pt2')\n"
    code += "results = [run(ids) for ids in requests]"
    torch.testing.assert_close(run_without_rewriter(code, requests, tmp_path), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("state", "status"), [("keep", "wrong"), ("fresh", "ok")])
def test_the_checker_finds_state_that_two_programs_do_not_share(state, status, define):
    guide = define(EXPORT + MODELS)
    torch.manual_seed(0)
    model = guide.transformers.LlamaForCausalLM(guide.transformers.LlamaConfig(**guide.TEXT, **guide.ROPE)).eval()
    rewritten = guide.rewriter.rewrite(copy.deepcopy(model), state=state)
    report = guide.rewriter.check(model, rewritten, [request("", 2, 5)], targets=["generate"], explore=False)
    assert (report.tracers[0].original.status, report.tracers[0].rewritten.status) == ("fails", status), report
