"""With state="fresh", each traced call gives what a model that has had no other call gives."""

import copy
import pickle

import pytest
import torch
from support.replay import Flat, alone, assert_close, assert_same, replay, traced

import rewriter
from rewriter.errors import UsageError

SOURCE = """
import torch
from torch import nn

class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(4), persistent=False)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.total.add_(x.detach().sum(0))
        self.average = 0.5 * self.average + x.detach().mean(0)
        if not hasattr(self, "first"):
            self.first = x.detach().mean()
        return x * self.calls + self.total - self.average + self.first

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter = Counter()
        self.both = nn.Sequential(self.counter, self.counter)

    def forward(self, x):
        return {body}
"""
CALLS = [(torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)),) for seed in range(3)]


def build(define, body="self.counter(x)"):
    return define(SOURCE.replace("{body}", body)).Model().eval()


@pytest.mark.parametrize(
    "body",
    [
        "self.counter(x)",
        "self.counter(self.counter(x))",
        "sum([self.counter(x * n) for n in range(3)])",
        "self.both(x)",
        "self.counter(x) * self.counter.calls",
    ],
)
def test_state_lasts_for_one_call_of_the_model(define, body):
    original = build(define, body)
    model = rewriter.rewrite(copy.deepcopy(original), state="fresh", strict=True)
    assert_same(original, model, CALLS, ("eager", "compile", "decomposed"), fresh=True)


@pytest.mark.parametrize("tracer", ["compile", "export", "strict"])
def test_eager_calls_do_not_move_the_start_but_for_what_a_checkpoint_holds(define, tracer):
    original = build(define)
    model = rewriter.rewrite(copy.deepcopy(original), state="fresh")
    model(*CALLS[0])
    original.load_state_dict(model.state_dict())
    model, original = pickle.loads(pickle.dumps(model)).double(), original.double()
    calls, total = [(x.double(),) for (x,) in CALLS], model.counter.total.clone()
    assert_close(replay(traced(tracer, model, calls[0]), calls), alone(original, calls))
    assert model.counter.calls == 1
    assert_close([model.counter.total, model.counter.average], [total, original.counter.average])


def test_a_failed_trace_leaves_the_state_and_restore_leaves_nothing(define):
    original = build(define)
    model = rewriter.rewrite(copy.deepcopy(original), state="fresh")
    for each in (original, model):
        each(*CALLS[0])
    with pytest.raises(RuntimeError):
        torch.export.export(model, (torch.ones(3, 5),))
    rewriter.restore(model)
    assert vars(model.counter).keys() == vars(original.counter).keys()
    assert_close(dict(model.named_buffers()), dict(original.named_buffers()))
    assert model.counter.calls == 1


@pytest.mark.releases
@pytest.mark.parametrize("options", [{}, {"target": "export"}, {"plain": True}])
def test_dynamic_rope_starts_each_call_anew_after_a_long_eager_call(options):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    rope = {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
    config = transformers.LlamaConfig(**sizes, **rope, num_hidden_layers=1, initializer_range=0.5)
    original = transformers.LlamaModel(config).eval()
    ids, positions = torch.arange(6)[None], torch.arange(6)[None]
    calls = [{"input_ids": ids, "position_ids": positions + start, "use_cache": False} for start in (40, 10, 20, 0)]
    if options.get("plain") and transformers.__version__.startswith("4.48"):  # See docs/limits.md.
        with pytest.raises(rewriter.RefusedError, match="_compute_dynamic_ntk_parameters.*No rule has a plain form"):
            rewriter.rewrite(original, state="fresh", plain=True, strict=True)
        return
    model = rewriter.rewrite(copy.deepcopy(original), state="fresh", **options)
    with torch.no_grad():
        in_order = replay(Flat(copy.deepcopy(original), calls[0]), calls)
        assert not torch.allclose(in_order[1][0], alone(original, calls)[1][0], atol=1e-2)
        model(ids, position_ids=positions + 90)
        for tracer in ("decomposed",) if options.get("target") else ("compile", "decomposed"):
            assert_close(replay(traced(tracer, model, calls[0]), calls), alone(original, calls))


def test_a_buffer_that_another_attribute_views_is_refused(define):
    source = SOURCE.replace("{body}", "self.counter(x)")
    model = define(source).Model()
    model.counter.head = model.counter.total[:2]
    with pytest.raises(rewriter.RefusedError, match="`self.total` is changed in place"):
        rewriter.rewrite(model, state="fresh", strict=True)


def test_keep_says_that_programs_do_not_share_state(define):
    assert "do not share state" in str(rewriter.report(rewriter.rewrite(build(define))))
    with pytest.raises(UsageError, match="keep"):
        rewriter.rewrite(build(define), state="new")
