"""Flax modules: equal variables, outputs, state and gradients, under jit."""

import inspect

import jax
import pytest
from support.jax_runs import assert_close, fixed, inputs, load, with_gradient

import rewriter

HEADER = "import flax.linen as nn\nimport jax\nimport jax.numpy as jnp\n"
BLOCK = """
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, train):
                return nn.Dense(4)(nn.BatchNorm(use_running_average=not train)(x))
"""


def keys():
    return {"params": jax.random.key(0), "dropout": jax.random.key(1)}


# Each case, and what its rewrite must hold.
CASES = {
    "remat at the top level, counted from the wrong place": (
        "static_argnums=(2,)",
        BLOCK
        + """
        Block = nn.remat(Block, static_argnums=(1,))

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return Block(name="a")(x, True) + Block(name="b")(x, train=False)
        """,
    ),
    "a list of blocks from setup, and a negative position": (
        "block(x, True)",
        BLOCK
        + """
        class Model(nn.Module):
            def setup(self):
                cls = nn.remat(Block, static_argnums=(-1,))
                self.blocks = [cls() for _ in range(2)]

            def __call__(self, x):
                for block in self.blocks:
                    x = block(x, train=True)
                return x
        """,
    ),
    "decorators, and a flag that only a submodule tests": (
        '@functools.partial(nn.jit, static_argnames=("frozen",))',
        BLOCK
        + """
        class Outer(nn.Module):
            @nn.jit
            @nn.compact
            def __call__(self, x, frozen):
                return Block()(x, not frozen)

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.jit(Block)(name="b")(Outer()(x, False), train=False)
        """,
    ),
    "a lifted method in the class body": (
        "self.mix(x, True)",
        """
        class Model(nn.Module):
            def setup(self):
                self.dense = nn.Dense(4)

            def _mix(self, x, squash):
                return jnp.tanh(self.dense(x)) if squash else x

            mix = nn.remat(_mix)

            def __call__(self, x):
                return self.mix(x, squash=True)
        """,
    ),
    "submodules from setup on both sides": (
        "nn.cond(",
        """
        class Model(nn.Module):
            def setup(self):
                self.left, self.right = nn.Dense(4), nn.Dense(4)

            def __call__(self, x):
                return self.left(x) if x.sum() > 0 else nn.relu(self.right(x))
        """,
    ),
    "inline submodules that share a name, with batch statistics and dropout": (
        "nn.cond(",
        """
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                norm = nn.BatchNorm(use_running_average=False)
                if x.mean() > 0:
                    x = nn.Dense(4)(norm(x))
                else:
                    x = nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x * 2))
                return nn.Dense(2)(x)
        """,
    ),
    "a chain of named submodules": (
        "nn.cond(",
        """
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                if x.mean() > 1:
                    return nn.Dense(4, name="high")(x)
                elif x.mean() < 0:
                    x = nn.Dense(4, name="low")(x)
                return nn.Dense(4, name="out")(x)
        """,
    ),
    "a variable that one side writes": (
        "nn.cond(",
        """
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                peak = self.variable("stats", "peak", jnp.ones, ())
                scale = self.param("scale", nn.initializers.ones, (4,))
                if x.max() > peak.value:
                    peak.value = x.max()
                return x * scale / peak.value
        """,
    ),
    "a loop over a submodule": (
        "is_initializing",
        """
        class Model(nn.Module):
            limit: float = 1.0

            def setup(self):
                self.dense = nn.Dense(4)

            def __call__(self, x):
                while jnp.abs(x).max() > self.limit:
                    x = x / 2 + jnp.tanh(self.dense(x)) / 8
                return x
        """,
    ),
    "layers that stop early": (
        "nn.cond(",
        """
        class Model(nn.Module):
            def setup(self):
                self.layers = [nn.Dense(4) for _ in range(2)]

            def __call__(self, x):
                for layer in self.layers:
                    x = layer(x)
                    if jnp.abs(x).max() < 1:
                        break
                return x
        """,
    ),
}


def paths(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize("name", CASES)
def test_a_module_traces_and_is_equal(name):
    expected, code = CASES[name]
    source, text = fixed(HEADER, code)
    assert expected in text
    original, rewritten = load(source, untraced=True).Model(), load(text).Model()
    variables = jax.jit(rewritten.init)(keys(), inputs()[1])
    if "cls = nn.remat" not in source and "@nn.jit" not in source:  # `nn.jit` derives other keys.
        made = paths(original.init(keys(), inputs()[1]))
        assert_close({path: paths(variables)[path] for path in made}, made)

    def applied(model):
        def run(params, x):
            return model.apply({**variables, "params": params}, x, rngs=keys(), mutable=["batch_stats", "stats"])

        return with_gradient(run)

    traced = jax.jit(applied(rewritten))
    for x in inputs()[1:]:
        assert_close(traced(variables["params"], x), applied(original)(variables["params"], x))


REPORT = (
    BLOCK
    + """
        def run(cls, x, train):
            variables = cls().init(jax.random.key(0), x, train)
            return cls().apply(variables, x, train, mutable=["batch_stats"])

        def model(x):
            return run(nn.remat(Block, static_argnums=(1,)), x, True)
    """
)


def test_a_flag_under_remat_fails_until_it_is_rewritten():
    source, text = fixed(HEADER, REPORT)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        load(source).model(inputs()[0])
    assert text == source.replace("(1,)", "(2,)")
    expected = with_gradient(load(source, untraced=True).model)(inputs()[0])
    assert_close(with_gradient(load(text).model)(inputs()[0]), expected)


def test_jit_of_apply_counts_the_variables():
    code = BLOCK + "\n        block = Block()\n        apply = jax.jit(block.apply)\n"
    module = load(fixed(HEADER, code)[1])
    variables = module.block.init(keys(), inputs()[0], False)
    expected = module.block.apply(variables, inputs()[0], False)
    assert_close(module.apply(variables, inputs()[0], False), expected)
    assert_close(module.apply(variables, inputs()[0], train=False), expected)


def test_check_accepts_the_rewrite_and_not_the_original():
    source, text = fixed(HEADER, CASES["a variable that one side writes"][1])
    original = load(source).Model()
    assert rewriter.check(original, load(text).Model(), [(inputs()[0],)]).ok
    assert not rewriter.check(original, original, [(inputs()[0],)]).ok


def test_an_nnx_module_goes_through_its_own_cond():
    source, text = fixed(
        "import jax\nfrom flax import nnx\n",
        """
        class Model(nnx.Module):
            def __init__(self):
                self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

            def __call__(self, x):
                if x.mean() > 0:
                    x = self.norm(x)
                return x
        """,
    )
    from flax import nnx

    original, rewritten, traced = load(source).Model(), load(text).Model(), nnx.jit(lambda model, x: model(x))
    for x in inputs():
        assert_close((traced(rewritten, x), rewritten.norm.mean[...]), (original(x), original.norm.mean[...]))


REFUSED = {
    "if x.sum() > 0:\n    x = nn.Dense(4)(x)\nreturn nn.Dense(2)(x)": "which name Flax gives",
    "if x.sum() > 0:\n    return nn.Dense(4)(x)\nreturn nn.Dense(4, use_bias=False)(x)": "names alike",
    "if x.sum() > 0:\n    x = x * self.param('w', nn.initializers.ones, ())\nreturn x": "creates a variable",
    "drop = nn.Dropout(0.5, deterministic=False)\nif x.sum() > 0:\n    x = drop(x)\nreturn drop(x)": "draws a key",
    "while x.sum() > 0:\n    x = nn.Dense(4)(x)\nreturn x": "repeatedly",
    "norm = nn.BatchNorm(False)\nwhile x.sum() > 0:\n    x = norm(x)\nreturn x": "may write variables",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_would_change_names_or_keys_is_refused(body):
    start = "class Model(nn.Module):\n    @nn.compact\n    def __call__(self, x):\n        "
    source = HEADER + start + body.replace("\n", "\n        ") + "\n"
    text, findings = rewriter.rewrite_source(source)
    assert text == source
    assert any(f.status == "refused" and REFUSED[body] in f.reason for f in findings), findings


def test_a_flag_with_a_default_is_not_declared_to_remat_for_unseen_callers():
    code = BLOCK.replace("x, train)", "x, train=False)") + "\n        Saved = nn.remat(Block)\n"
    source = HEADER + inspect.cleandoc("\n" + code) + "\n"
    text, findings = rewriter.rewrite_source(source)
    assert text == source and [finding.status for finding in findings] == ["unsafe"]
    assert "static_argnums=(2,)" in rewriter.rewrite_source(source, unsafe=True).text
