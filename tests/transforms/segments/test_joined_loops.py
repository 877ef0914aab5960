"""A loop over pieces that are joined again exports with no loop in its graph, for any number of pieces."""

import copy
import io
import itertools

import pytest
import torch
from support.replay import Flat, assert_close, assert_same, traced

import rewriter

HEAD = """
import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    block = 2

    def spans(self, start, size, stride=1):
        rows, columns = torch.meshgrid(torch.arange(size[0].item()), torch.arange(size[1].item()), indexing="ij")
        both = torch.stack([rows * stride, columns]).reshape(2, -1)
        both += start
        return both

    def forward(self, sizes: torch.Tensor, kinds: torch.Tensor, keep: torch.Tensor | None = None):
"""
EACH = "pieces = []\nfor h, w in sizes.tolist():\n"
JOIN = "\nreturn torch.cat(pieces)"
RUNS = """
ends = []
out = torch.zeros(2, kinds.shape[0], kinds.shape[1], dtype=torch.long)
remaining = iter(sizes)
for row in range(kinds.shape[0]):
    own = kinds[row]
    if keep is not None:
        own = own[keep[row].bool()]
    place, parts = 5, []
    for kind, run in itertools.groupby(own.tolist()):
        if kind == 0:
            count = len(list(run))
            parts.append(torch.arange(count).expand(2, -1) + place)
            place += count
        else:
            span = self.spans(place, next(remaining), 3)
            parts.append(span)
            place = span.max() + 2
    if keep is None:
        out[:, row] = torch.cat(parts, dim=1)
    else:
        out[:, row, keep[row].bool()] = torch.cat(parts, dim=1)
    ends.append(place - 1)
return out, torch.tensor(ends)
"""
LOOPS = {
    "rows": EACH + "    pieces.append(torch.arange(h).unsqueeze(1).expand(-1, w).flatten())" + JOIN,
    "blocks": "pieces = []\nfor h, w in sizes:\n"
    "    grid = torch.arange(w * h * 4).view(h, self.block, w, self.block)\n"
    "    pieces.append(torch.stack([grid.permute(0, 2, 1, 3).flatten(), grid.flatten()], -1).repeat(h, 1))" + JOIN,
    "running offset": "start = 1\n" + EACH + "    pieces.append(torch.arange(w)[:, None].repeat(1, 2) + start)\n"
    "    start += h * w" + JOIN,
    "two appends, one of them conditional": EACH
    + "    pieces.append(torch.arange(2, 2 + h))\n    if w > 1 and h < 3:\n"
    "        pieces.append(torch.full((w,), 7 // (w - 1)))" + JOIN,
    "padded and selected": "ends = [0]\n"
    + EACH
    + "    grid = F.pad(torch.arange(h * w).view(h, w), (1, w % 2), value=-1)\n"
    "    ends.extend(((grid >= 0).sum(1).cumsum(0) + ends[-1]).tolist())\n    flat = grid.transpose(0, 1).flatten()\n"
    "    pieces.append(flat[flat != -1])\nreturn torch.cat(pieces), torch.tensor(ends)",
    "inner loop": EACH + "    for row in range(w - 2, h + 1, 2):\n        pieces.append(torch.arange(w) * row)" + JOIN,
    "runs": RUNS,
}
LEFT = {
    "two loops that grow one list": EACH + "    for row in range(h):\n        pieces.append(torch.arange(w))\n"
    "    for row in range(h):\n        pieces.append(torch.arange(w) + 1)" + JOIN,
    "float pieces": EACH + "    pieces.append(torch.arange(h) / w)" + JOIN,
    "an offset that doubles": "start = 1\n"
    + EACH
    + "    pieces.append(torch.arange(h) + start)\n    start += start"
    + JOIN,
    "an offset that is read later": "start = 1\n"
    + EACH
    + "    pieces.append(torch.arange(h))\n    start += w"
    + JOIN
    + " + start",
    "a changed alias": EACH + "    a = torch.arange(h)\n    b = a.view(-1)\n    b += 1\n    pieces.append(a)" + JOIN,
    "a changed 0-d tensor": "start = 0\n" + EACH + "    start = (torch.arange(h) + start).max() + 1\n    old = start\n"
    "    start += 1\n    pieces.append(torch.arange(w) + old)" + JOIN,
    "the last piece": "last = torch.arange(2)\n" + EACH + "    pieces.append(last)\n    last = torch.arange(h)" + JOIN,
    "a counted list": EACH + "    pieces.append(torch.arange(h))" + JOIN + " * len(pieces)",
    "an early exit": EACH + "    pieces.append(torch.arange(h))\n    if w == 1:\n        break" + JOIN,
    "rows that are read back": "out = torch.zeros(kinds.shape, dtype=torch.long)\nfor row in range(kinds.shape[0]):\n"
    "    out[row] = torch.arange(out[0].tolist()[0] + kinds.shape[1]) + 1\nreturn out",
}


def call(rows, masked=False):
    """Each row lists its runs: a number of text tokens, or the size of an image."""
    sizes = [run for row in rows for run in row if isinstance(run, tuple)]
    kinds = [[k for run in row for k in ([1] * (run[0] * run[1]) if run in sizes else [0] * run)] for row in rows]
    kinds = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in kinds], batch_first=True)
    keep = torch.ones_like(kinds)
    keep[-1, -1] = 0
    return (torch.tensor(sizes), kinds, keep)[: 2 + masked]


ROWS = [
    [[1, (2, 3), 2, (1, 1), 1], [3, (2, 2), 1, (1, 2), 2]],
    [[(3, 1), 1], [6], [2, (1, 2), 1, (2, 4), 1]],
    [[2, (4, 2), 1, (2, 2), 3, (1, 3), 2, (3, 3), 1], [1, (2, 1), 1]],
]


def models(define, body, **options):
    source = HEAD + "\n".join(f"        {line}" for line in body.strip("\n").split("\n")) + "\n"
    original = define(source).Model().eval()
    return original, rewriter.rewrite(copy.deepcopy(original), **options)


def rules_of(model):
    return {edit.rule for edit in rewriter.report(model).edits}


def loops_in(program):
    return [node for node in program.graph.nodes if "while_loop" in str(node.target)]


@pytest.mark.parametrize(("name", "masked"), [*itertools.product(LOOPS, [False]), ("runs", True)])
def test_one_export_serves_any_number_of_pieces(define, name, masked):
    original, model = models(define, LOOPS[name], target="export", plain=True)
    assert "joined-loop" in rules_of(model) and not rewriter.report(model).refusals
    assert_same(
        original,
        model,
        [call(rows, masked) for rows in ROWS],
        ("eager", "saved" if masked else "export"),
        dynamic=True,
    )


def test_with_no_target_export_and_fullgraph_take_the_form_without_a_loop(define):
    original, model = models(define, LOOPS["runs"])
    calls = [call(rows, masked=True) for rows in ROWS]
    assert not loops_in(traced("export", model, calls[0], dynamic=True))
    assert_same(original, model, calls, ("eager", "export", "compile"), dynamic=True)


def test_what_the_loop_rejects_is_rejected(define):
    original, model = models(define, LOOPS["runs"], target="export", plain=True)
    sizes, kinds = call(ROWS[0])
    bad = [(sizes[:-1], kinds), (sizes + 1, kinds), (-sizes, kinds)]
    errors = [IndexError("out of bounds"), *[RuntimeError("the pieces do not fit")] * 2]
    tracers = ("eager", "export")
    assert_same(original, model, [(sizes, kinds)], tracers, bad_calls=bad, traced_errors=errors, dynamic=True)


def test_sizes_that_are_floats_keep_the_loop(define):
    original, model = models(define, EACH + "    pieces.append(torch.arange(int(h * 2)) * w)" + JOIN, target="export")
    sizes, kinds = call(ROWS[0])
    assert_same(original, model, [(sizes + 0.5, kinds)], ("eager",))
    assert "not sizes.is_floating_point()" in str(rewriter.report(model))


@pytest.mark.parametrize("name", LEFT)
def test_loops_that_have_no_such_form_stay(define, name):
    assert "joined-loop" not in rules_of(models(define, LEFT[name], target="export", plain=True)[1])


PIECES = """
import torch
from torch import nn


class Model(nn.Module):
    def features(self, x: torch.Tensor, lengths: torch.Tensor):
        x = x.sin()
        {}

    def forward(self, x: torch.Tensor, lengths: torch.Tensor):
        pieces = self.features(x, lengths)
        return {}
"""
CUTS = {"list": "return list(x)", "split": "sizes = lengths.tolist()\n        return torch.split(x, sizes)"}
CUT_CALLS = [(torch.randn(sum(lengths), 2, 3), torch.tensor(lengths)) for lengths in ([2, 3], [1, 0, 6], [4, 1])]


@pytest.mark.parametrize("cut", CUTS)
def test_pieces_that_are_only_concatenated_may_be_any_number(define, cut):
    original = define(PIECES.format(CUTS[cut], "torch.cat(pieces, dim=0)")).Model()
    bad = [(torch.randn(4, 2, 3), torch.tensor([2, 3]))] if cut == "split" else []
    assert_same(original, rewriter.rewrite(copy.deepcopy(original)), CUT_CALLS, ("eager", "export"), bad, dynamic=True)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    "use",
    [
        "type(pieces)(piece + 1 for piece in pieces[::-1])",
        "pieces[1] * isinstance(pieces, (list, tuple)) * len(pieces)",
    ],
)
def test_any_other_use_of_the_pieces_fixes_their_number(define, cut, use):
    original = define(PIECES.format(CUTS[cut], use)).Model()
    run = traced("export", rewriter.rewrite(copy.deepcopy(original)), CUT_CALLS[0], dynamic=True)
    assert_close(run(*CUT_CALLS[2]), Flat(original, CUT_CALLS[2])(*CUT_CALLS[2]))
    with pytest.raises(AssertionError, match="Guard failed"):
        run(*CUT_CALLS[1])


@pytest.mark.parametrize("cut", CUTS)
def test_returned_pieces_are_saved_as_a_plain_list_or_tuple(define, cut):
    original, file = define(PIECES.format(CUTS[cut], "pieces")).Model(), io.BytesIO()
    free = [{0: torch.export.Dim.AUTO}] * 2
    torch.export.save(
        torch.export.export(rewriter.rewrite(copy.deepcopy(original)), CUT_CALLS[0], dynamic_shapes=free), file
    )
    program, wanted = torch.export.load(io.BytesIO(file.getvalue())), original(*CUT_CALLS[2])
    assert program.call_spec.out_spec.type is type(wanted)
    assert_close(program.module()(*CUT_CALLS[2]), wanted)
