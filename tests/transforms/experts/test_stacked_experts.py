"""Stacked experts give the loop's numbers in a graph of one size, and leave the parameters as they were."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from support.replay import assert_close, assert_same, assert_same_gradients
from torch import nn

import rewriter
from rewriter.engine.rule import Example
from rewriter.runtime.core import experts as forms

EXPERT = """
class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(8, 32), nn.SiLU()
        self.down = nn.Sequential(nn.Dropout(), nn.Linear(16, 8, bias=False))

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return {}
"""
GATED = "self.down(self.act(gate) * up)"
TOP = "shares, chosen = x[:, :4].softmax(-1).topk(2)\nout = torch.zeros_like(x)\n"
ONE_HOT = TOP + "mask = F.one_hot(chosen, len(self.experts)).permute(2, 1, 0)\n"
ADD = "    out.index_add_(0, rows, self.experts[e](x[rows]) * shares[rows, slot, None])\n"
BY_MASK = ONE_HOT + "for e in range(len(self.experts)):\n    slot, rows = torch.where(mask[e])\n" + ADD
SORTED = """chosen = x[:, :4].argmax(-1)
order = chosen.argsort()
queue, pieces, start = x[order], [], 0
counts = F.one_hot(chosen, 4).sum(0)
counts = counts.cpu().numpy()
for expert, count in zip(self.experts, counts):
    if count == 0:
        continue
    pieces.append(expert(queue[start : start + count]))
    start += count
out = torch.cat(pieces)[order.argsort()]
"""
DISPATCH = {
    "one-hot mask": BY_MASK,
    "nonzero": ONE_HOT
    + "hit = mask.sum((1, 2)).nonzero()\nfor e in hit:\n    slot, rows = torch.where(mask[e].squeeze(0))\n"
    + ADD,
    "unique": TOP + "for e in chosen.unique():\n    rows, slot = (chosen == e).nonzero(as_tuple=True)\n" + ADD,
    "sum by index": TOP + "for e, expert in enumerate(self.experts):\n    rows, slot = torch.where(chosen == e)\n"
    "    out[rows] += shares[rows, slot, None] * expert(x[rows])\n",
    "ids of no expert": "ids, out = x.argmax(-1) - 2, x.clone()\nfor e, expert in enumerate(self.experts):\n"
    "    own = ids == e\n    if own.any():\n        out[own] = expert(x[own])\n",
    "sorting": SORTED,
}
CALLS = [(torch.randn(24, 8, generator=torch.Generator().manual_seed(seed)),) for seed in (0, 1)]
CALLS.append((torch.ones(24, 8).cumsum(1),))
X = CALLS[0][0]


@pytest.fixture
def built(define):
    def build(body=BY_MASK, result=GATED, count=4, **options):
        init = f"self.experts = nn.ModuleList(Expert() for _ in range({count}))"
        original = define(Example(f"{body}return out", init, EXPERT.format(result)).source()).Model().eval()
        return original, rewriter.rewrite(copy.deepcopy(original), **{"target": "compile"} | options)

    torch._dynamo.reset()
    with torch.no_grad():
        yield build


def compiled(model, fullgraph=True):
    graphs = []
    return torch.compile(model, fullgraph=fullgraph, backend=lambda graph, _: graphs.append(graph) or graph), graphs


def is_stacked(model):
    return getattr(vars(model.experts).get("_stacks"), "layers", {}) != {}


@pytest.mark.parametrize(("dispatch", "target"), [*((name, "compile") for name in DISPATCH), ("nonzero", None)])
def test_each_dispatch_is_one_graph_with_the_numbers_of_the_loop(built, dispatch, target):
    original, model = built(DISPATCH[dispatch], target=target)
    run, graphs = compiled(model, fullgraph=False)
    assert_close([run(*call) for call in CALLS], [original(*call) for call in CALLS])
    assert len(graphs) == 1 and is_stacked(model)
    assert_same(original, model, CALLS, ["eager"])


@pytest.mark.parametrize(
    ("dtype", "fullgraph", "operation"),
    [
        (torch.float32, True, "item"),
        (torch.float32, False, "while_loop_3"),
        (torch.float32, False, " @ "),
        (torch.bfloat16, False, "grouped_mm"),
    ],
)
def test_each_form_for_many_rows(built, monkeypatch, dtype, fullgraph, operation):
    monkeypatch.setattr(forms, "_MAX_ROW_BY_ROW", 0)
    monkeypatch.setattr(forms, "_MAX_SEPARATE_LOOPS", 0 if operation == " @ " else 16)
    original, model = (model.to(dtype) for model in built())
    run, graphs = compiled(model, fullgraph)
    for (x,) in CALLS:
        wanted = original(x.to(dtype))  # A bias is added after the product is rounded.
        rounding = 4 * torch.finfo(dtype).eps * float(wanted.abs().max())
        torch.testing.assert_close(run(x.to(dtype)), wanted, rtol=0, atol=rounding)
    assert len(graphs) == 1 and operation in graphs[0].print_readable(print_output=False)


def test_code_that_is_compiled_for_one_layer_serves_the_others(built):
    original, first = built()
    layers, graphs = [first, copy.deepcopy(first), copy.deepcopy(first)], []

    def backend(graph, _):
        return graphs.append(graph) or graph

    for scale, layer in enumerate(layers, 1):
        layer.experts[1].up.weight.mul_(scale)
    for layer in layers:
        assert_close(torch.compile(layer, fullgraph=True, backend=backend)(X), layer(X))
    assert len(graphs) == 1 and all(map(is_stacked, layers))
    assert "_stacks" not in vars(rewriter.restore(first).experts) and torch.equal(first(X), original(X))


def test_the_graph_does_not_grow_with_the_experts(built):
    sizes = []
    for count in (4, 32):
        run, graphs = compiled(built(count=count)[1])
        run(X)
        sizes.append(len(graphs[0].graph.nodes))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "body",
    [
        BY_MASK.replace("(x[rows])", "(x[rows].flip(0))"),
        BY_MASK.replace("(x[rows])", "(out[rows])"),
        BY_MASK.replace("shares[rows, slot, None]", "len(rows)"),
        BY_MASK.replace("for e", "mask[0] = 0\nfor e"),
        BY_MASK.replace("out.index_add_(0, rows, self", "out[rows] = (self"),
        BY_MASK + "out = out * len(rows)\n",
        SORTED.replace("[], 0", "[], 1"),
        SORTED.replace("    start += count\n", ""),
    ],
)
def test_a_loop_whose_iterations_are_not_row_wise_stays(body):
    source = Example(f"{body}return out", "self.experts = nn.ModuleList([nn.Linear(8, 8)] * 4)").source()
    assert "can_stack" not in rewriter.rewrite_source(source, target="compile").text


def hooked(model):
    model.experts[2].up.register_forward_hook(lambda *call: call[2] * 2)


def adapted(model):
    model.experts[2].up = nn.Sequential(model.experts[2].up, nn.Tanh())


def other_activation(model):
    model.experts[2].act = nn.Tanh()


def tied(model):
    model.experts[2].up.weight = model.experts[1].up.weight


@pytest.mark.parametrize("change", [hooked, adapted, other_activation, tied])
def test_experts_that_differ_keep_the_loop(built, change):
    original, model = built()
    change(original), change(model)
    assert_close(compiled(model)[0](X), original(X))
    assert not is_stacked(model)


@pytest.mark.parametrize(
    "result", ["self.down(gate) - up.sum()", "self.down(gate) * len(x)", "self.down(gate.flip(0))"]
)
def test_an_expert_that_mixes_rows_keeps_the_loop(built, result):
    original, model = built(result=result)
    assert_close(compiled(model, fullgraph=False)[0](X), original(X))
    assert not is_stacked(model)


def loaded(model):
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})


def assigned(model):
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()}, assign=True)


def new_data(model):
    model.experts[2].up.weight.data = model.experts[2].up.weight * 2


@pytest.mark.parametrize("change", [loaded, assigned, new_data, adapted, lambda model: model.double().float()])
def test_compiled_code_follows_a_later_change(built, change):
    original, model = built()
    run, _ = compiled(model)
    run(X)
    change(original), change(model)
    assert_close(run(X), original(X))


def test_weights_that_are_swapped_while_the_old_ones_live_are_an_error(built):
    _, model = built()
    run, _ = compiled(model)
    run(X)
    old = [parameter.data for parameter in model.parameters()]
    for parameter, data in zip(model.parameters(), old, strict=True):
        parameter.data = data * 2
    with pytest.raises(RuntimeError, match="were replaced"):
        run(X)


def test_the_stacks_cost_no_memory_and_do_not_show(built):
    original, model = built()
    parameters = list(model.parameters())
    with torch.inference_mode():
        compiled(model)[0](X)
    weight = model.experts._stacks.layers[".up"][0]
    assert [row.data_ptr() for row in weight] == [expert.up.weight.data_ptr() for expert in model.experts]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_close(safetensors.torch.load(safetensors.torch.save(model.state_dict())), dict(original.state_dict()))
    files = [io.BytesIO(), io.BytesIO()]
    for file, saved in zip(files, (model, original), strict=True):
        torch.save(saved.state_dict(), file)
    assert files[0].tell() == files[1].tell()
    assert not is_stacked(copy.deepcopy(model)) and not is_stacked(pickle.loads(pickle.dumps(model)))
    with torch.enable_grad():
        assert_same_gradients(original, model, CALLS[:1], compiled=True)
        model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(compiled(model)[0](X), model(X))
    weight = weakref.ref(weight)
    model.half(), torch._dynamo.reset(), gc.collect()
    assert weight() is None
