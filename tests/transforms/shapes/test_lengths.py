"""What the rules on lengths must not do. The case files show what they must."""

import copy
from pathlib import Path

import pytest
import torch
from support.modules import load_case
from support.replay import Flat, assert_same, traced

import rewriter
from rewriter.engine.rule import Example

TABLE = 'self.rows = 4\nself.register_buffer("table", torch.arange(4.0), persistent=False)'
GROWS = "n = x.shape[1]\nif n > self.rows:\n    self.rows = n\n    self.table = {build}\nreturn x * {read}"


def rows(*lengths):
    return [(torch.randn(2, length, generator=torch.Generator().manual_seed(length)),) for length in lengths]


@pytest.mark.parametrize(
    ("build", "read"),
    [
        ("torch.arange(n) + self.table.sum()", "self.table[:n]"),
        ("torch.linspace(0, 3, n)", "self.table[:n]"),
        ("torch.arange(n) / n", "self.table[-n:]"),
        ("torch.arange(n) / n", "self.table[:n] + torch.full((1,), self.rows)"),
        ("torch.arange(n).float()", "self.table[-n:]"),
        ("torch.arange(n).float()", "self.table[:n] / self.rows"),
        ("torch.arange(n).float()", "self.table.mean()"),
    ],
)
def test_a_table_that_remembers_earlier_lengths_is_refused(build, read):
    findings = rewriter.rewrite_source(Example(GROWS.format(build=build, read=read), TABLE).source()).findings
    assert [finding.status for finding in findings if finding.rule == "growing-table"] == ["refused"]


@pytest.mark.parametrize("target", [None, "export"])
@pytest.mark.parametrize(
    "build",
    [
        "torch.arange(n) * (10000 * n / 4) ** -0.5",
        "torch.arange(n - 1, -1, -1).float()",
        "torch.arange(n).float().softmax(0)",
        "torch.arange(n) * (n / 7 if n >= 7 else 1.0)",
    ],
)
def test_a_table_that_follows_from_the_longest_length_is_built_for_that(define, build, target):
    model = define(Example(GROWS.format(build=build, read="self.table[:n]"), TABLE).source()).Model()
    rewritten = rewriter.rewrite(copy.deepcopy(model), target=target, strict=True)
    assert_same(model, rewritten, rows(3, 6, 5, 7, 11, 2), ("eager", "export"), dynamic=True)
    traced("export", rewritten, rows(3)[0], dynamic=True)
    assert rewritten.rows == 4 and torch.equal(rewritten.table, model.table)


def test_a_capacity_that_starts_as_none(define):
    forward = GROWS.format(build="torch.arange(n) / n", read="self.table[:n]").replace(
        "if n", "if self.rows is None or n"
    )
    model = define(Example(forward, TABLE.replace("rows = 4", "rows = None")).source()).Model()
    assert_same(model, rewriter.rewrite(copy.deepcopy(model)), rows(3, 6, 5, 2), ("eager", "export"), dynamic=True)


def test_frequencies_that_are_rescaled_just_above_the_table_follow_the_longest_length(define):
    rescales = "if n > 6:\n    self.register_buffer('rate', torch.ones(()) * (n / 3 - 1) ** -0.5, persistent=False)\n"
    forward = GROWS.format(build="torch.arange(n) * self.rate", read="self.table[:n]").replace(
        "if n", rescales + "if n"
    )
    model = define(Example(forward, TABLE + "\nself.register_buffer('rate', torch.ones(()), False)").source()).Model()
    rewritten = rewriter.rewrite(copy.deepcopy(model), strict=True)
    assert_same(model, rewritten, rows(3, 6, 9, 7, 12, 2), ("eager", "export"), dynamic=True)


def test_a_setting_that_is_scaled_past_a_limit_exports_for_both_sides(define):
    forward = (
        "n, base = x.shape[1], 9.0\nif n > 6:\n    base = base * (n / 3 - 1) ** 1.5\nreturn x / base ** x.sigmoid()"
    )
    model = define(Example(forward).source()).Model()
    assert_same(model, rewriter.rewrite(copy.deepcopy(model)), rows(4, 9, 2, 7), ("eager", "export"), dynamic=True)


def test_an_infinite_number_in_the_arm_not_taken_does_not_reach_the_result(define):
    forward = (
        "n = x.shape[1]\nif n % 3:\n    x, limit = F.pad(x, (0, 3 - n % 3)), 0.5\nelse:\n    limit = math.inf\n"
        "return x.clamp(max=limit)"
    )
    model = define(Example(forward).source()).Model()
    rewritten = rewriter.rewrite(copy.deepcopy(model))
    assert [edit.rule for edit in rewriter.report(rewritten).edits] == ["length-branch"]
    assert_same(model, rewritten, rows(4, 8), ("eager", "export"), dynamic=True)


def test_with_fresh_state_that_table_is_built_for_each_call_alone(define):
    model = define(Example(GROWS.format(build="torch.arange(n) / n", read="self.table[:n]"), TABLE).source()).Model()
    rewritten = rewriter.rewrite(copy.deepcopy(model), state="fresh", strict=True)
    assert_same(model, rewritten, rows(9, 6, 3), ("export",), dynamic=True, fresh=True)


def test_an_export_uses_the_old_table_where_the_original_does(define):
    """The first table was rounded, so that one built afresh would differ."""
    source = Example(GROWS.format(build="torch.arange(n) / 3", read="self.table[:n]"), TABLE).source()
    model = define(source).Model()
    model.table = (torch.arange(4) / 3).bfloat16().float()
    rewritten = rewriter.rewrite(copy.deepcopy(model))
    run = traced("export", rewritten, rows(6)[0], dynamic=True)
    for (x,) in rows(3, 9):
        assert torch.equal(run(x)[0], copy.deepcopy(model)(x))
    assert rewritten.rows == 4 and torch.equal(rewritten.table, model.table)


def test_a_slice_that_is_written_through_stays_a_view(define):
    forward = "n = x.shape[1]\ny = F.pad(x, (0, -n % 4))\nhead = y[:, :n]\nhead.mul_(2)\nreturn y"
    model = define(Example(forward).source()).Model()
    assert_same(model, rewriter.rewrite(copy.deepcopy(model)), rows(6, 6), ("export",), dynamic=True)


def test_an_arm_that_cannot_run_leaves_the_export_guarded(define):
    forward = """
        if x.shape[1] % 4 == 0:
            return x.view(2, -1, 4).sum(2)
        return F.pad(x, (0, -x.shape[1] % 4)).view(2, -1, 4).sum(2)
    """
    model = define(Example(forward).source()).Model()
    run = traced("export", rewriter.rewrite(copy.deepcopy(model)), rows(10)[0], dynamic=True)
    torch.testing.assert_close(run(*rows(10)[0])[0], model(*rows(10)[0]))
    with pytest.raises(AssertionError, match="Guard failed"):
        run(*rows(12)[0])


def test_a_static_export_holds_only_the_arm_taken():
    case = load_case("fixable", "shape_resize_positions")
    model, call = case.build(), case.calls()[0]
    graphs = [torch.export.export(Flat(m, call), call).graph for m in (model, rewriter.rewrite(copy.deepcopy(model)))]
    assert [node.target for node in graphs[0].nodes] == [node.target for node in graphs[1].nodes]


@pytest.mark.parametrize("name", ["rope_cache_grows", "shape_pad_to_window"])
def test_export_alone_needs_no_helper_for_a_dynamic_length(name, define):
    case = load_case("fixable", name)
    text = rewriter.rewrite_source(Path(case.__file__).read_text(), target="export").text
    assert "rewriter" not in text
    original, rewritten = case.build(), define(text).build()
    rewritten.load_state_dict(original.state_dict())
    assert_same(original, rewritten, case.calls(), ("eager", "export"), dynamic=True)


def test_the_plain_form_keeps_the_old_rows_where_they_suffice(define):
    source = Example(GROWS.format(build="torch.arange(n) / 3", read="self.table[:n]"), TABLE).source()
    text = rewriter.rewrite_source(source, target="export").text
    assert "rewriter" not in text
    assert_same(define(source).Model(), define(text).Model(), rows(3, 4, 9), ("export",), dynamic=True)


@pytest.mark.parametrize("name", ["table_doubles", "table_lazy_alibi"])
def test_a_later_pass_over_a_file_takes_no_capacity_for_state(name):
    text = Path(load_case("fixable", name).__file__).read_text()
    rules = {finding.rule for finding in rewriter.rewrite_source(text, target="export").findings}
    assert rules == {"growing-table", "length-slice"}


def test_a_table_that_starts_empty_has_no_old_rows(define):
    empty = 'self.rows = 0\nself.register_buffer("table", torch.empty(0), persistent=False)'
    source = Example(GROWS.format(build="torch.arange(n) / 3", read="self.table[:n]"), empty).source()
    text = rewriter.rewrite_source(source, target="export").text
    assert_same(define(source).Model(), define(text).Model(), rows(3, 9), ("export",), dynamic=True)


def test_padding_that_is_counted_as_missing_rows_has_a_plain_form(define):
    forward = """
        missing = (4 - x.shape[1] % 4) % 4
        if missing > 0:
            x = F.pad(x, (0, missing), value=-9.0)
        x = x.view(2, -1, 4).softmax(2).flatten(1)
        if missing > 0:
            x = x[..., :-missing]
        return x
    """
    source = Example(forward).source()
    text = rewriter.rewrite_source(source, target="export").text
    assert "rewriter" not in text
    assert_same(define(source).Model(), define(text).Model(), rows(10, 12, 7, 16), ("export",), dynamic=True)


WINDOWS = """
batch, length = x.shape
mask, extra = x > 0, None
missing = (4 - length % 4) % 4
if missing > 0:
    x = F.pad(x, (0, missing))
    if extra is not None:
        extra = torch.cat([extra, extra.new_zeros(batch, missing)], dim=1)
    if mask is not None:
        mask = F.pad(mask, (0, missing), value=False)
width = x.shape[1]
scale = 1
if x.sum() > 0:
    x = self.dense((x * mask).view(batch, width // 4, 4)).flatten(1).view(batch, width)
    scale = 2
return x * scale
"""


def test_padded_inputs_and_a_branch_on_their_values_are_saved_for_any_sizes(define):
    original = define(Example(WINDOWS, "self.dense = nn.Linear(4, 4)").source()).Model()
    calls = [(torch.randn(batch, length) + shift,) for batch, length, shift in ((2, 10, 1), (3, 17, 1), (5, 16, -1))]
    assert_same(original, rewriter.rewrite(copy.deepcopy(original)), calls, ("eager", "saved"), dynamic=True)


def test_an_arm_that_reads_a_dynamic_size_twice_exports(define):
    body = "batch, length = x.shape\nif x.sum() > 0:\n    x = x.view(batch, length, 1).cumsum(1).view(batch, length)\n"
    original = define(Example(body + "return x").source()).Model()
    calls = [(torch.randn(batch, 7) + shift,) for batch, shift in ((2, 3), (3, 3), (5, -3))]
    assert_same(original, rewriter.rewrite(copy.deepcopy(original), target="export"), calls, ("export",), dynamic=True)


def test_a_saved_program_keeps_the_draw_of_layer_drop(define):
    body = "if self.training:\n    chance = torch.rand([])\n    if chance < self.rate:\n        return x\n"
    original = define(Example(body + "return x + torch.rand_like(x)", "self.rate = 0.0").source()).Model().train()
    assert_same(original, rewriter.rewrite(copy.deepcopy(original)), rows(3), ("eager", "saved"))
