"""State in plain PyTorch: a chosen table, and a length that is kept in one buffer."""

import re
import textwrap

import pytest
import torch
from support.commands import git, run, write
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

DECORATOR = """
import torch


def follows_positions(forward):
    def wrapper(self, x, positions):
        length = positions.max() + 1
        if length > self.covered:
            rates, self.gain = self.make_rates(length)
            self.register_buffer("rates", rates, persistent=False)
            self.covered = length
        if length < self.native and self.covered > self.native:
            self.first_rates = self.first_rates.to(x.device)
            self.register_buffer("rates", self.first_rates, persistent=False)
            self.covered = self.native
        return forward(self, x, positions)

    return wrapper
"""
MODEL = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.native = self.covered = 8
        rates, self.gain = self.make_rates(8)
        self.register_buffer("rates", rates, persistent=False)
        self.first_rates = self.rates

    def make_rates(self, length):
        return (length * 1.1) ** -torch.linspace(0, 1, 4), 2.0

    @follows_positions
    def forward(self, x, positions):
        return x * (positions[:, None] * self.rates.float()).cos() * self.gain
"""
CALLS = [(torch.ones(3, 4), torch.arange(3) + start) for start in (0, 40, 20, 5, 0, 12, 6)]


def pair(define, target="export", text=DECORATOR + MODEL):
    result = rewriter.rewrite_source(text, target=target, plain=True)
    assert [finding.rule for finding in result.findings if finding.blocks] == ["high-water-mark"]
    assert "rewriter" not in result.text
    assert rewriter.rewrite_source(result.text, target=target, plain=True).text == result.text
    return define(text).Model, define(result.text).Model


@pytest.mark.parametrize(
    ("target", "tracers"),
    [("export", ("eager", "decomposed", "strict")), ("compile", ("onegraph",)), (None, ("compile", "export"))],
)
def test_the_length_is_kept_from_call_to_call(define, target, tracers):
    original, rewritten = pair(define, target)
    assert_same(original(), rewritten(), CALLS, tracers)
    assert list(rewritten().state_dict()) == []


def test_the_table_may_be_a_plain_attribute(define):
    text = (DECORATOR + MODEL).replace("self.rates\n", "rates * 1\n")
    text = re.sub(r'self.register_buffer\("rates", (.*), persistent=False\)', r"self.rates = \1.clone()", text)
    original, rewritten = pair(define, None, text)
    assert_same(original(), rewritten(), CALLS, ("compile", "decomposed"))


def test_a_built_model_gets_the_buffer_too(define):
    cls = define(DECORATOR + MODEL).Model
    rewritten = rewriter.rewrite(cls(), target="export")
    assert "covered_state" in dict(rewritten.named_buffers())
    assert_same(cls(), rewritten, CALLS, ("export",))


def test_a_cast_model_keeps_its_rounded_table_until_a_branch_replaces_it(define):
    original, rewritten = pair(define)
    assert_same(original().bfloat16(), rewritten().bfloat16(), CALLS, ("export",))


def test_a_program_starts_from_the_state_that_eager_calls_left(define):
    models = [cls() for cls in pair(define)]
    for model in models:
        model(*CALLS[1])
    assert_same(*models, CALLS[2:], ("export",))


def test_a_model_that_is_built_on_the_meta_device_gets_no_buffer_to_fill(define):
    with torch.device("meta"):
        model = pair(define)[1]()
    assert model.covered_state.tolist() == [0, 0] and "covered_state" not in dict(model.named_buffers())


@pytest.mark.parametrize("fault", ["gain", "positions"])
def test_export_fails_where_the_buffer_would_not_be_all_the_state(define, fault):
    model, (x, positions) = pair(define)[1](), CALLS[0]
    model.gain = 3.0 if fault == "gain" else model.gain
    with pytest.raises(NotImplementedError, match="only an integer length"):
        torch.export.export(model, (x, positions + 0.5 if fault == "positions" else positions))


def test_a_file_that_lacks_the_classes_of_its_decorator_is_refused():
    findings = rewriter.rewrite_source(DECORATOR, target="export", plain=True).findings
    assert "forward-state" in [finding.rule for finding in findings if finding.status == "refused"]


def test_the_emulator_keeps_the_tables_that_a_decorated_method_may_read(define):
    text = rewriter.rewrite_source(DECORATOR, target="export").text
    assert_same(define(DECORATOR + MODEL).Model(), define(text + MODEL).Model(), CALLS, ("export",))


PEAK = """
def update(self, x):
    peak = torch.max(x)
    if peak > self.peak:
        self.peak = peak
        self.scale = 1 / peak
"""


@pytest.mark.parametrize(
    "text", [PEAK.replace("self", "module"), "class Base(torch.nn.Module):" + textwrap.indent(PEAK, "    ")]
)
def test_state_is_refused_where_forward_is_in_another_file(text):
    findings = rewriter.rewrite_source(f"import torch\n{text}", target="export").findings
    assert ("outside-state", "refused") in [(finding.rule, finding.status) for finding in findings]


def test_a_replaced_buffer_is_kept_by_a_submodule_unless_its_shape_changes(define):
    forward = "self.total = self.total + x.detach()\nreturn x * self.total"
    source = Example(forward, 'self.register_buffer("total", torch.zeros(4))').source()
    text = rewriter.rewrite_source(source, target="export").text
    assert "rewriter" not in text
    calls = [(torch.full((4,), value),) for value in (1.0, 2.0, 3.0)]
    assert_same(define(source).Model(), define(text).Model(), calls, ("decomposed", "strict"))
    with pytest.raises(NotImplementedError, match="shape or the dtype"):
        torch.export.export(define(text).Model(), (torch.ones(2, 4),))


def test_an_eager_reset_causes_no_recompile(define):
    model, graphs = rewriter.rewrite(define(DECORATOR + MODEL).Model()), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        model(*CALLS[0])
        compiled(*CALLS[1])
    assert len(graphs) == 1


def test_a_patch_of_a_decorator_adds_the_buffer_to_the_classes_that_use_it(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    git(tmp_path, "init", "-q")
    user = "import torch\n\nfrom .positions import follows_positions\n\n" + MODEL
    write(tmp_path, {"toy/__init__.py": "", "toy/positions.py": DECORATOR, "toy/a.py": user, "toy/b.py": user})
    result = run(capsysbinary, "diff", "--plain", "--target", "export", "toy/positions.py")
    git(tmp_path, "apply", input=result.out.encode())
    assert result.status == 0
    assert all('register_buffer("covered_state"' in (tmp_path / "toy" / name).read_text() for name in ("a.py", "b.py"))
