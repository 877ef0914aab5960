"""Rewrites JAX source, and runs it beside its original."""

import inspect
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np

from rewriter import rewrite_source

_X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


def inputs():
    """Made on demand: an array starts jax's threads, and from then on the checker cannot fork."""
    return [jnp.asarray(x) for x in (_X, -3 * _X - 1, abs(_X) * 0.1 + 0.01, _X * 2 + 2)]


def fixed(header, code):
    """The source and its rewrite, which leaves no blocker and is final."""
    source = header + inspect.cleandoc("\n" + code) + "\n"
    text, findings = rewrite_source(source)
    assert findings and all(finding.status == "fixed" for finding in findings), findings
    assert "rewriter import" not in text
    assert rewrite_source(text) == (text, ())
    return source, text


def load(text, untraced=False):
    """With `untraced`, `jit` and `remat` do nothing: that is what their wrong use was meant to compute."""
    module = types.ModuleType(f"jax_case_{len(sys.modules)}")
    sys.modules[module.__name__] = module  # Flax's dataclasses look their module up.
    if untraced:
        module.plain = lambda target=None, **options: target or module.plain
        for name in ("jax.jit", "jax.checkpoint", "nn.remat", "nn.jit"):
            text = text.replace(name, "plain")
    exec(compile(text, module.__name__, "exec"), vars(module))
    return module


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b) and np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def with_gradient(function):
    def run(*arguments):
        def loss(*arguments):
            output = function(*arguments)
            return sum(jnp.sum(jnp.sin(leaf * 1.0)) for leaf in jax.tree.leaves(output)), output

        return jax.grad(loss, has_aux=True, argnums=range(len(arguments)))(*arguments)

    return run


def assert_equal_when_traced(source, text):
    original, rewritten = load(source, untraced=True).model, load(text).model
    traced = jax.jit(with_gradient(rewritten))
    if "vmap" in source:  # No Python branch can be mapped, so the reference maps by hand.
        original = load(source.replace("jax.vmap(", "(lambda f: lambda x: jnp.stack([f(v) for v in x]))(")).model
    for x in inputs():
        with jax.disable_jit("lax.scan" in source):
            expected = with_gradient(original)(x)
        assert_close(traced(x), expected)
    assert_close(rewritten(x), expected[1])
