"""A rewritten model behaves as the original does when code asks for its class, or changes it afterwards."""

import copy
import pickle

import pytest
import torch
import transformers
from support.models import SIZES, dynamic_llama, token_ids
from support.replay import assert_close, assert_same

import rewriter
from rewriter.engine.rule import Example

HEADER = """
import torch
from torch import nn

def flip(x):
    return x * 2 if x.sum() > 0 else -x

class Gate(nn.Module):
    calls = 0

    def forward(self, x, bias=0.0):
        return flip(x) + bias

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Tanh(), Gate()])
        self.act, self.drop, self.clips = nn.ReLU(), nn.Dropout(0.0), False

    def forward(self, x):
        return x + 1

class Model(Base):
    def forward(self, x):
"""
CALLS = [(torch.ones(2, 4),), (-torch.ones(2, 4),)]
QUESTIONS = {
    "type is": "for m in self.layers:\n    x = m(x, 1.0) if type(m) is Gate else m(x)\nreturn x",
    "class in": "for m in self.layers:\n    x = x + (m.__class__ in (nn.ReLU, Gate))\nreturn flip(x)",
    "table": "for m in self.layers:\n    x = m(x) * {Gate: 3, nn.Tanh: 5}[type(m)]\nreturn x",
    "super": "return flip(super(self.__class__, self).forward(x))",
}


@pytest.fixture
def written(define):
    return lambda body: define(HEADER + "".join(f"        {line}\n" for line in body.split("\n")))


@pytest.mark.parametrize("question", QUESTIONS)
def test_the_exact_class_is_the_stock_class(written, question):
    module = written(QUESTIONS[question])
    assert_same(module.Model(), rewriter.rewrite(module.Model(), strict=True), CALLS, ["eager", "compile"])


def test_other_methods_see_the_stock_class_too(define):
    module = define(
        HEADER
        + """        return flip(x)

    def extra_repr(self):
        type(self).shown = True
        return super(type(self), self).extra_repr() + "!"
"""
    )
    assert rewriter.rewrite(module.Model()).extra_repr() == "!" and module.Model.shown


@pytest.mark.parametrize("owner", ["module", "class"])
def test_a_function_that_is_patched_later_runs(written, owner, monkeypatch):
    module = written("return self.layers[1](x)")
    model, x = rewriter.rewrite(module.Model(), strict=True), CALLS[0][0]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), x * 2)
    with monkeypatch.context() as patch:
        if owner == "module":
            patch.setattr(module, "flip", torch.tanh)
        else:
            patch.setattr(module.Gate, "forward", lambda self, x, bias=0.0: x.tanh())
        assert torch.equal(model(x), x.tanh()) and torch.equal(compiled(x), x.tanh())
    assert torch.equal(compiled(-x), x)


@pytest.mark.parametrize(
    "patch",
    [
        lambda self, x, other=5.0, bias=0.0: x * other + bias,
        lambda self, y, shift: y * 5.0 + shift,
        lambda *args, **kwargs: (lambda self, x, other=5.0, bias=0.0: x * other + bias)(*args, **kwargs),
    ],
)
def test_a_later_patch_with_other_parameters_gets_each_argument_in_its_place(define, monkeypatch, patch):
    gate = define(HEADER.replace("bias=0.0", "bias").partition("class Base")[0]).Gate
    model, x = rewriter.rewrite(gate(), strict=True), CALLS[0][0]
    monkeypatch.setattr(gate, "forward", patch)
    for run in (model, torch.compile(model, fullgraph=True, backend="eager")):
        assert torch.equal(run(x, 1.0) if "shift" in patch.__code__.co_varnames else run(x, bias=1.0), x * 5 + 1)


@pytest.mark.parametrize(
    "use",
    [
        "return x + extra if 'extra' in locals() else x",
        "return x + vars().get('extra', 0)",
        "return x * len(locals())",
        "try:\n    return extra\nexcept NameError:\n    return x",
    ],
)
def test_a_branch_whose_variables_are_inspected_is_refused(written, use):
    module = written(f"if x.sum() > 0:\n    extra = x * 3\n{use}")
    with pytest.warns(rewriter.RewriteWarning, match="sees|catches"):
        assert_same(module.Model(), rewriter.rewrite(module.Model()), CALLS, ["eager"])


BRANCH = """h = x - 0.5 * torch.arange(4)
y = x
if x.sum() > 0:
    y = self.drop(self.act(h)) * 2
    if self.clips:
        h.clamp_(max=0.25)
return y + h"""


@pytest.mark.parametrize(
    ("path", "name", "value"), [("act", "inplace", True), ("drop", "p", 0.5), ("", "clips", True)]
)
def test_a_setting_that_an_edit_rests_on_is_checked_while_tracing(written, path, name, value):
    module = written(BRANCH)
    models = module.Model().eval(), rewriter.rewrite(module.Model().eval(), strict=True)
    assert_same(*models, CALLS, ["compile"])
    for model in models:
        setattr(model.get_submodule(path), name, value)
    assert_same(*models, CALLS, ["eager"])
    with pytest.raises(RuntimeError, match=f"{name}.* rewrite again"):
        torch.export.export(models[1], CALLS[0])
    with pytest.raises(RuntimeError, match=f"{name}.* rewrite again"):
        torch.compile(models[1], fullgraph=True, backend="eager")(*CALLS[0])


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("first", [False, True], ids=["evaluation", "training"])
def test_one_rewrite_serves_both_modes(written, first, copied):
    module = written("if self.training:\n    return flip(x)\nreturn x if x.max() > 0 else x * 5")
    model = copied(rewriter.rewrite(module.Model().train(first), CALLS[0]))
    assert_same(module.Model().train(not first), model.train(not first), CALLS, ["compile"])


def test_a_batch_norm_in_a_branch_tracks_statistics_after_train(written):
    module = written("if x.sum() > 0:\n    x = self.act(x)\nreturn x + self.act.running_mean")
    original = module.Model()
    original.act = torch.nn.BatchNorm1d(4)
    model = rewriter.rewrite(copy.deepcopy(original.eval()), strict=True)
    assert_same(original.train(), model.train(), CALLS * 2, ["compile"])


def test_a_class_that_another_library_derived_is_kept(written):
    module = written("return flip(x) if self.training else x")
    model = rewriter.rewrite(module.Model().eval())
    model.__class__ = type("Sharded", (type(model),), {"shards": 2})
    assert_same(module.Model(), model.train(), CALLS, ["compile"])
    assert model.shards == 2 and type(rewriter.restore(model)).__bases__ == (module.Model,)


@pytest.mark.releases
def test_training_and_checkpointing_after_the_rewrite():
    def trained(prepare):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, use_cache=False)
        model = transformers.LlamaForCausalLM(config).eval()
        call = prepare(model)
        enable = getattr(model.train(), "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        call(input_ids=token_ids(6), labels=token_ids(6)).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    compiled = trained(lambda model: torch.compile(rewriter.rewrite(model), fullgraph=True, backend="eager"))
    assert_close(compiled, trained(lambda model: model))


@pytest.mark.releases
def test_a_rewritten_layer_is_really_checkpointed():
    model, runs = rewriter.rewrite(dynamic_llama(num_hidden_layers=1).train()), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    model(token_ids(6), labels=token_ids(6), use_cache=False).loss.backward()
    assert len(runs) == 2


def test_a_hook_that_asks_for_the_exact_class_is_reported(define):
    hook = "def doubled(module, inputs, output):\n    return output * 2 if type(module) is Model else output"
    module = define(Example("return x + 1 if x.sum() > 0 else x", outside=hook).source())
    model = rewriter.restore(rewriter.rewrite(module.Model(), strict=True))
    model.register_forward_hook(module.doubled)
    with pytest.raises(rewriter.RefusedError, match="exact class"):
        rewriter.rewrite(model, strict=True)


@pytest.mark.parametrize(
    "forward",
    [
        "return gated(x, self.act)",
        "return through(x, self)",
        "h = x * 1\ny = self.act(h)\nif x.sum() > 0:\n    y += 1\nreturn h + y",
    ],
)
def test_a_setting_is_checked_where_a_function_or_an_alias_rests_on_it(define, forward):
    outside = """
    def gated(x, act):
        h = y = x - 0.5
        if x.sum() > 0:
            y = act(h) * 2
        return y + h

    def through(x, model):
        return gated(x, model.act)
    """
    module = define(Example(forward, "self.act = nn.ReLU()", outside).source())
    model = rewriter.rewrite(module.Model(), strict=True)
    assert_same(module.Model(), model, CALLS, ["export"])
    model.act.inplace = True
    with pytest.raises(RuntimeError, match="inplace.* rewrite again"):
        torch.export.export(model, CALLS[0])


def test_a_forward_that_goes_through_added_buffers_is_refused(define):
    counting = "self.total = self.total + x.sum()\nreturn x * self.total + "
    init = 'self.total = 0.0\nself.register_buffer("scale", torch.ones(1))'
    rewriter.rewrite(define(Example(counting + "next(self.buffers())", init).source()).Model(), strict=True)
    with pytest.raises(rewriter.RefusedError, match="buffers that the rewrite adds"):
        rewriter.rewrite(define(Example(counting + "len(list(self.buffers()))", init).source()).Model(), strict=True)


def test_a_guard_that_no_example_has_tried_is_named(define):
    module = define(Example("return x.exp() if torch.compiler.is_compiling() else torch.exp(x)").source())
    assert "were not compared" in str(rewriter.report(rewriter.rewrite(module.Model(), strict=True)))
    assert not rewriter.report(rewriter.rewrite(module.Model(), CALLS[0])).findings
