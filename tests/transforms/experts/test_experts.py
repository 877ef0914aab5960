"""Loops and guards over selections come out as plain PyTorch, and only where an empty selection changes nothing."""

import copy
import textwrap

import pytest
import torch
from support.replay import assert_same, assert_same_gradients, traced

import rewriter
from rewriter.engine.rule import Example

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
CALLS = [(X,), (-X.abs(),), (X.abs(),)]
LAYERS = """
self.experts = nn.ModuleList(Expert() for _ in range(4))
self.head, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
self.weight, self.calls = nn.Parameter(torch.ones(4, 4, 4)), 0
"""
EXPERT = """
class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(4, 4)

    def forward(self, x):
        gate, up = self.up(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)

def largest(rows):
    return rows / rows.max()
"""
ROUTED = "mask, y = F.one_hot(x.topk(2)[1], 4).permute(2, 1, 0), torch.zeros_like(x)\n"
HITS = ROUTED + "for e in mask.sum((1, 2)).nonzero():\n"
ROWS = "    slot, rows = torch.where(mask[e].squeeze(0))\n"
ADD = "    y.index_add_(0, rows, self.experts[e](x[rows]))\n"


def source_of(body):
    return Example(f"{body}return y", LAYERS, EXPERT).source()


def guarded(work):
    return f"rows, y = x[:, 0] > 0, x.clone()\nif rows.any():\n{textwrap.indent(work, '    ')}\n"


def rules_that_edit(body):
    findings = rewriter.rewrite_source(source_of(body), target="export", plain=True).findings
    return {finding.rule for finding in findings if finding.status == "fixed"}


MATTERS = {
    "counter": guarded("y[rows] = 0\nself.calls += 1"),
    "batch statistics": guarded("y[rows] = self.norm(x[rows])"),
    "dropout of all rows": guarded("y[rows] = self.drop(x)[rows]"),
    "maximum in a callee": guarded("y[rows] = largest(x[rows])"),
    "first row": guarded("y[rows] = x[rows][0]"),
    "inferred size": guarded("part = x[rows]\ny[rows] = part.view(part.shape[0], -1)"),
    "division by the count": guarded("y[rows] = x[rows] @ (self.weight[0] / rows.sum())"),
    "source with rows of its own": guarded("y[rows] = x.sin()"),
    "index from values": guarded("y[rows] = x[(~rows).sum()]"),
    "other rows": guarded("y[~rows] = 0"),
    "variable that is read later": guarded("y = x[rows]"),
    "rejection": guarded("y[rows] = 0\nassert x.min() > -9"),
    "list that is counted": "kept = []\n" + guarded("kept.append(x[rows])") + "y = y * len(kept)\n",
    "copy that is then changed": guarded("x = x.masked_fill(rows[:, None], 0)") + "x += 1\n",
    "mask that changed": "m, y = x[:, 0] > 0, x.clone()\nn = m.sum()\nm = ~m\nif n > 0:\n    y[m] = 0\n",
    "signed sum": "m, y = x[:, 0].sign().long(), x.clone()\nif m.sum() != 0:\n    y[m.bool()] = 0\n",
    "float that gets a gradient": "y, shift = x.clone(), x[0, 0].relu()\nif shift != 0:\n    y = y + shift\n",
    "other axis of the mask": HITS + "    slot, rows = torch.where(mask[:, int(e)])\n" + ADD,
    "mask that changed in the loop": HITS + "    mask = 1 - mask\n" + ROWS + ADD,
    "mask that changed in place": ROUTED
    + "hit = mask.sum((1, 2)).nonzero()\nmask[0] = 1\nfor e in hit:\n"
    + ROWS
    + ADD,
    "first hit only": HITS + ROWS + ADD + "    break\n",
    "last hit is read": HITS + ROWS + ADD + "y = y + e\n",
    "integer mask as an index": HITS + "    y[mask[int(e)]] = 0\n",
    "ignored id": "ids, y = x.argmax(-1) - 1, x.clone()\nfor e in ids.unique():\n    if e < 0:\n        continue\n"
    "    y[ids == e] = self.experts[e](x[ids == e])\n",
}


@pytest.mark.parametrize("name", MATTERS)
def test_work_that_matters_on_no_rows_keeps_its_test(name):
    assert not rules_that_edit(MATTERS[name]) & {"expert-loop", "empty-guard"}


IDLE = {
    "stacked weights": HITS
    + "    e = e[0]\n    _, rows = torch.where(mask[e])\n    y[rows] += x[rows] @ self.weight[e]\n",
    "sorted runs": "ids, order = x.argmax(-1).sort()\nx, runs, start = x[order], [], 0\n"
    "for i, n in enumerate(F.one_hot(ids, 4).sum(0)):\n    end = start + n\n    if n > 0:\n"
    "        runs.append(self.experts[i](x[start:end]))\n        start = end\ny = torch.cat(runs)\n",
    "assigned runs": "ids, order = x.argmax(-1).sort()\nx, y, start = x[order], torch.zeros_like(x), torch.tensor(0)\n"
    "for expert, n in zip(self.experts, F.one_hot(ids, 4).sum(0)):\n    if n == 0:\n        continue\n"
    "    end = start + n\n    y[start:end] = expert(x[start:end])\n    start = end\n",
    "early return": "rows, y = x[:, 0] > 0, x.clone()\nif not rows.any():\n    return y\n"
    "y[rows] = self.head(x[rows])\n",
}


@pytest.mark.parametrize("name", IDLE)
def test_idle_work_is_traced_with_the_same_numbers(name, define):
    source = source_of(IDLE[name])
    text = rewriter.rewrite_source(source, target="export").text
    assert "is_compiling()" in text and "rewriter" not in text and "torch.cond" not in text
    original, model = define(source).Model(), define(text).Model()
    model.load_state_dict(original.state_dict())
    assert_same(original, model, CALLS, ("eager", "export"))


def test_at_load_time_only_the_loop_is_edited(define):
    original = define(source_of(HITS + ROWS + ADD)).Model().eval()
    model = rewriter.rewrite(copy.deepcopy(original), target="export")
    assert [(edit.rule, edit.tier) for edit in rewriter.report(model).edits] == [("expert-loop", "plain")]
    assert type(model.experts[0]) is type(original.experts[0])
    assert_same(original, model, CALLS, ("eager", "export"))
    assert_same_gradients(original, model, CALLS)


def test_an_id_without_an_expert_is_still_rejected(define):
    body = (
        "ids, y = x[:, 0].long(), x.clone()\nfor e in ids.unique():\n    y[ids == e] = self.experts[e](x[ids == e])\n"
    )
    model = define(rewriter.rewrite_source(source_of(body), target="export").text).Model()
    with pytest.raises(RuntimeError, match="out of range"):
        traced("export", model, (X.abs(),))(X.abs() + 4)
