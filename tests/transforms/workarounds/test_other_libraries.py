"""Forms of code that libraries other than transformers have."""

import copy
import textwrap

import pytest
import torch
from support.replay import assert_same

import rewriter
from rewriter.engine.rule import Example

CALLS = [(torch.randn(b, n, generator=torch.Generator().manual_seed(n)),) for b, n in ((3, 4), (3, 4), (2, 7))]
CALLS[1] = (-CALLS[1][0],)
OWN_CALL = """
class Pool(nn.Module):
    def __call__(self, x, index, size=None):
        return super().__call__(x, index, size=int(index.max()) + 1 if size is None else size)

    def forward(self, x, index, size):
        return x.new_zeros(x.shape[:1] + (size,)).index_add(1, index, x)
"""
SETUP = """
if not self.ready:
    self.centre.copy_(x.mean())
    torch.save(self.centre, self.path)
    self.ready.fill_(True)
return x - self.centre
"""


@pytest.fixture
def pair(define):
    def build(*code):
        original = define(Example(*code).source()).Model()
        return original, rewriter.rewrite(copy.deepcopy(original), CALLS[0], strict=True, verify=False)

    return build


def test_a_module_with_its_own_call_method(pair):
    models = pair("return self.pool(x, (x[0] > 0).cumsum(0)).sin().sum(1)", "self.pool = Pool()", OWN_CALL)
    assert_same(*models, CALLS, dynamic=True)


def test_an_index_that_only_the_example_shows_to_be_a_scalar(pair):
    models = pair("return x * self.table[x.argsort().flatten()[0]]", "self.table = torch.arange(9.0)")
    assert_same(*models, CALLS[:2], ("eager", "onegraph", "export"))


@pytest.mark.parametrize(
    "layer", ["nn.GRU(1, 2, 2, bidirectional=True)", "nn.LSTM(1, 3, proj_size=2)", "nn.RNN(1, 2)"]
)
def test_a_packed_sequence_exports_for_every_length(pair, layer):
    forward = """
lengths = (x > 0).sum(1).clamp(min=1)
output, states = self.memory(nn.utils.rnn.pack_padded_sequence(x.T[..., None], lengths, enforce_sorted=False))
return nn.utils.rnn.pad_packed_sequence(output, total_length=x.shape[1])[0], states
"""
    assert_same(*pair(forward, f"self.memory = {layer}"), CALLS, ("eager", "export"), dynamic=True)


def test_a_setup_that_cannot_be_traced_is_refused_until_it_has_run(define, tmp_path):
    init = f"self.path = '{tmp_path / 'centre.pt'}'\nself.register_buffer('ready', torch.tensor(False))\n"
    original = define(Example(SETUP, init + "self.register_buffer('centre', torch.zeros(()))").source()).Model()
    with pytest.raises(rewriter.RefusedError):
        rewriter.rewrite(copy.deepcopy(original), strict=True)
    original(*CALLS[0])
    model = rewriter.rewrite(copy.deepcopy(original), strict=True)
    assert_same(original, model, CALLS[:2])
    model.ready.fill_(False)
    with pytest.raises(RuntimeError, match="`ready` is not set"):
        torch.export.export(model, CALLS[0]).module()(*CALLS[0])


def test_a_test_for_none_on_a_tensor_leaves_other_callers_of_that_function_alone():
    forward = """
extra = x if x.sum() > 0 else None
for part in self.names:
    if exists(part):
        self.report(part)
return x + 1 if exists(extra) else x
"""
    source = Example(forward, "self.names = ['a']", "def exists(value):\n    return value is not None").source()
    lines = [source.split("\n")[finding.line - 1] for finding in rewriter.rewrite_source(source).findings]
    assert lines and not any("exists(part)" in line for line in lines)


def test_a_dynamic_size_is_compared_with_a_proxy_by_value(pair):
    helper = "def fits(size, rows):\n    if size != rows.size(1):\n        raise ValueError\n    return rows"
    forward = "rows = fits(x.shape[1] if x.dim() == 2 else x.sum(), x[x[:, 0] > 0])\nreturn rows.sum(0)"
    assert_same(*pair(forward, "", helper), CALLS, dynamic=True)


def test_counts_from_a_scatter_go_to_numpy_under_the_same_name(pair):
    forward = """
    marks = x.new_zeros(x.shape, dtype=torch.long)
    marks.scatter_(1, x.argmax(1, keepdim=True) % 2, 1)
    counts = marks[:, :2].sum(0)
    counts = counts.cpu().numpy()
    start, total = 0, x[0]
    for index, count in enumerate(counts):
        total = total + x[start : start + count].sum(0) * (index + 1)
        start = start + count
    return total
    """
    assert_same(*pair(textwrap.dedent(forward)), CALLS, dynamic=True)


PROCESSOR = """
class Base:
    def __call__(self, owner, x):
        if x.sum() > 0:
            return owner.linear(x.sum(1, keepdim=True))
        return x[:, :1] - 1


class Processor(Base):
    pass
"""


def test_a_helper_object_that_is_called_runs_its_rewritten_method(pair):
    init = "self.linear = nn.Linear(1, 1)\nself.processor = Processor()"
    assert_same(*pair("return self.processor(self, x)", init, PROCESSOR), CALLS, dynamic=True)


def test_a_sampler_without_a_generator_draws_the_same_at_any_size(pair):
    helper = "def noise(shape, generator=None):\n    return torch.randn(shape, generator=generator)"
    original, rewritten = pair("return x + noise(x.shape)", "", helper)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(rewritten, CALLS[0], dynamic_shapes=sizes).module()
    torch.manual_seed(0)
    wanted = original(*CALLS[2])
    torch.manual_seed(0)
    assert torch.equal(program(*CALLS[2]), wanted)
