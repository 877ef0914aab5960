"""Sizes, flags and keys that tensor values or a dynamic length decide, as code outside transformers spells them."""

import copy

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

OUTSIDE = """
import functools
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

class Ramp(nn.Module):
    @functools.lru_cache(8)
    def table(self, rows):
        return torch.arange(rows).float()

    def forward(self, x):
        return x * self.table(int(x.argmax()) + 1).sum()
"""
INIT = "self.memory, self.ramp, self.tables, self.on, self.off = nn.GRU(1, 3), Ramp(), {}, True, False"
LENGTHS = "lengths = (x > 0).sum(1).clamp(min=1)\n"
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
BY_VALUE = {
    "version": "if int(torch.__version__.split('.')[0]) < 2:\n    x = x + 1\nreturn x * 2",
    "pad_sequence": LENGTHS
    + "return pad_sequence([row[:n] for row, n in zip(x, lengths)], True, 2.0).cumsum(1).sum(1)",
    "size added to a shape": "rows = x.argmax().item() + 1\nreturn torch.ones((rows,) + x.shape[1:]).sum(0) + x",
    "method under lru_cache": "return self.ramp(x)",
    "key in a variable": "rows = int(x.argmax()) + 1\nkey = (rows, x.dtype)\nif key not in self.tables:\n"
    "    self.tables[key] = torch.arange(rows, dtype=x.dtype).cos()\nreturn x * self.tables[key].sum()",
    "flatten_parameters": LENGTHS + "packed = pack_padded_sequence(x.T[..., None], lengths, enforce_sorted=False)\n"
    "self.memory.flatten_parameters()\nreturn pad_packed_sequence(self.memory(packed)[0], total_length=4)",
}
BY_LENGTH = {
    "padding at the front": "if x.shape[1] < 6:\n    x = torch.cat([x.new_zeros(2, 6 - x.shape[1]), x], 1)\n"
    "return x[:, -6:] * 2",
    "scale for long inputs": "if x.shape[1] > 6 and self.on:\n    x = x * 1.5\nreturn x + 1",
    "switch inside the test": "if x.shape[1] > 6:\n    if self.off:\n        x = x * 1.5\nreturn x + 1",
    "table for each length": "n = x.shape[1]\nif n in self.tables:\n    return x * self.tables[n]\n"
    "table = torch.arange(n) / n\nself.tables[n] = table\nreturn x * table",
}


def models(define, forward, example):
    model = define(Example(forward, INIT, OUTSIDE).source()).Model().eval()
    return model, rewriter.rewrite(copy.deepcopy(model), example, strict=True, verify=False)


@pytest.mark.parametrize("name", BY_VALUE)
def test_what_values_decide_compiles_and_exports(define, name):
    calls = [(X,), (-X.abs(),), (X.abs(),)]
    assert_same(*models(define, BY_VALUE[name], calls[0]), calls)


@pytest.mark.parametrize("name", BY_LENGTH)
def test_what_the_length_decides_exports_for_every_length(define, name):
    calls = [(torch.arange(2.0 * length).view(2, -1),) for length in (5, 3, 9, 6)]
    assert_same(*models(define, BY_LENGTH[name], calls[0]), calls, ["eager", "export"], dynamic=True)


def test_a_traced_model_rejects_the_lengths_that_packing_rejects(define):
    forward = "packed = pack_padded_sequence(x.T[..., None], x[:, 0].long())\nreturn self.memory(packed)[1]"
    lengths = {
        "good": [4, 2, 1],
        "empty": [4, 2, 0],
        "empty inside": [4, 0, 2],
        "too long": [5, 2, 1],
        "unsorted": [1, 2, 3],
    }
    good, *bad = ((torch.tensor(given).float()[:, None].repeat(1, 4),) for given in lengths.values())
    errors = [*[RuntimeError("a length is not between 1 and")] * 3, RuntimeError("not sorted")]
    assert_same(*models(define, forward, good), [good], bad_calls=bad, traced_errors=errors)
