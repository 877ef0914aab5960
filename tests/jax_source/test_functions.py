"""Functions whose control flow depends on arrays: equal to the original eagerly, under jit, and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.jax_runs import assert_close, assert_equal_when_traced, fixed, inputs, load

from rewriter import rewrite_source
from rewriter.engine.registry import all_rules

HEADER = "import jax\nimport jax.numpy as jnp\n"

# Each case, and what its rewrite must hold.
CASES = {
    "cheap sides": (
        "jnp.where(",
        """
        def model(x):
            total = x.sum()
            if total > 0:
                y = x * 2
            else:
                y = -x
            return y
        """,
    ),
    "a side whose gradient is NaN where it is not taken": (
        "lax.cond(",
        """
        def model(x):
            if x.min() > 0:
                x = jnp.sqrt(x)
            return x
        """,
    ),
    "elif with two results": (
        "lax.cond(",
        """
        def model(x):
            y = x + 1
            if x.mean() > 0.5:
                y = jnp.tanh(y)
                z = y * x
            elif x.mean() < -0.1:
                z = jnp.exp(x)
            else:
                x += 1
                z = x
            return x + y + z
        """,
    ),
    "returns inside a static branch": (
        "lax.cond(",
        """
        def model(x, scale=2):
            if scale:
                if x.sum() < 0:
                    return x * 0
                x = x * scale
            return x + 1
        """,
    ),
    "a number or an array": (
        "broadcast=True",
        """
        def model(x):
            if x.min() > 0:
                shift = jnp.log(x)
            else:
                shift = 0
            return x + shift
        """,
    ),
    "a guard for None": (
        "if mask is not None:",
        """
        def masked(x, mask=None):
            if mask is not None and mask.sum() > 6:
                x = x * mask
            return x

        def model(x):
            return masked(x) + masked(x, x > 0)
        """,
    ),
    "a condition kept in a variable, and passed on": (
        "logical_or(",
        """
        def flip(x, wanted):
            return -x if wanted else x

        def model(x):
            is_wide = x.max() > 2 or x.min() < -2
            return flip(x, is_wide)
        """,
    ),
    "a condition of shape (1,)": (
        "reshape(",
        """
        def model(x):
            gate = x[0, :1]
            if gate > 0:
                return jnp.sin(x)
            return jnp.cos(x)
        """,
    ),
    "the body of a scan": (
        "jnp.where(",
        """
        def model(x):
            def step(carry, row):
                if carry > 0:
                    carry = carry - 1
                return carry + row.sum(), row * carry

            return jax.lax.scan(step, 0.0, x)[1]
        """,
    ),
    "a mapped function": (
        "lax.cond(",
        """
        def soften(v):
            if v > 0:
                return jnp.log(v)
            return v

        def model(x):
            return jax.vmap(soften)(x.ravel())
        """,
    ),
    "a while loop with a bound and a closure": (
        "lax.while_loop(",
        """
        def model(x):
            target = x * x + 1
            guess, steps = target, 0
            while steps < 20 and jnp.abs(guess * guess - target).max() > 1e-2:
                guess = (guess + target / guess) / 2
                steps += 1
            return guess
        """,
    ),
    "an endless loop that returns": (
        "lax.while_loop(",
        """
        def model(x):
            while True:
                y = x * 0.5
                if jnp.abs(y).max() < 0.3:
                    return y
                x = y
        """,
    ),
    "continue, and a loop variable that is read later": (
        "running",
        """
        def model(x):
            total = 0.0
            for index in range(3):
                row = x[index]
                if row.sum() < 0:
                    continue
                total = total + row.max()
                if total > 2:
                    break
            return total * index
        """,
    ),
    "a count and a mode under jit": (
        "static_argnums=(1, 2)",
        """
        def activate(x, mode):
            return jnp.tanh(x) if mode == "tanh" else jnp.sin(x)

        @jax.jit
        def repeat(x, times, mode):
            for _ in range(times):
                x = activate(x, mode)
            return x

        def model(x):
            return repeat(x, 2, "tanh") + repeat(x, times=1, mode="sin")
        """,
    ),
    "a keyword-only flag beside a static position": (
        'static_argnames=("axis", "negate")',
        """
        from functools import partial

        @partial(jax.jit, static_argnums=1)
        def total(x, axis, *, negate=False):
            return -x.sum(axis) if negate else x.sum(axis)

        def model(x):
            return total(x, axis=0, negate=True)
        """,
    ),
    "checkpoint at the top level, with a default left out": (
        "block(x, 2.0, True)",
        """
        def block(x, scale=2.0, clip=False):
            return jnp.clip(x, -1, 1) if clip else x * scale

        block = jax.checkpoint(block)

        def model(x):
            return block(x, clip=True) + block(x)
        """,
    ),
    "an array declared static": (
        "static_argnums=(1,)",
        """
        def head(x, count):
            return x[:count]

        def model(x):
            return jax.jit(head, static_argnums=0)(jnp.tanh(x), 2)
        """,
    ),
    "a flag through grad": (
        "static_argnums=(1,)",
        """
        def loss(w, square):
            return (w * w * w if square else w).sum()

        def model(x):
            return jax.jit(jax.grad(loss))(x, True)
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_case_traces_and_is_equal(name):
    expected, code = CASES[name]
    source, text = fixed(HEADER, code)
    assert expected in text
    assert_equal_when_traced(source, text)


EXAMPLES = [(rule, example) for rule in all_rules().values() if rule.dialect == "jax" for example in rule.fixes]


@pytest.mark.parametrize(
    "example", [pytest.param(example, id=rule.name) for rule, example in EXAMPLES if "trax" not in example.source()]
)
def test_a_rule_example_traces_and_is_equal(example):
    assert_equal_when_traced(*fixed("", example.source()))


HALVING = "def model(x):\n    while jnp.abs(x).max() > 1:\n        x = x * {}\n    return x\n"


def test_a_loop_has_forward_gradients_and_can_be_mapped():
    original, rewritten = (load(text).model for text in fixed(HEADER, HALVING.format(0.5)))
    x = inputs()[1]
    assert_close(jax.jit(lambda x: jax.jvp(rewritten, (x,), (x,)))(x), jax.jvp(original, (x,), (x,)))
    assert_close(jax.vmap(rewritten)(x), jnp.stack([original(row) for row in x]))


def test_a_loop_past_the_replay_has_the_right_value_and_no_wrong_gradient():
    model = load(fixed(HEADER, HALVING.format(0.999))[1]).model
    value, gradient = jax.jit(jax.value_and_grad(model))(4.0)
    assert 0.999 < value <= 1 and np.isnan(gradient)


REFUSED = {
    "if x.sum() > 0:\n    return x.mean(axis=0)\nreturn x": "different shapes",
    "return x[:1] if x.sum() > 0 else x[:2]": "different shapes",
    "on = False\nif x.sum() > 0:\n    on = True\nreturn x if on is True else -x": "sets a flag",
    "if x.max() > 1:\n    return model(x / 2)\nreturn x": "calls `model`",
    "if x.sum() > 0:\n    return 0.0\nreturn x": "a number where",
    "y = None\nif x.sum() > 0:\n    y = x\nreturn y": "is None",
    "if x.sum() > 0:\n    y = x\nreturn y": "does not always set",
    "mode = 'a' if x.sum() > 0 else 'b'\nreturn mode": "a string",
    "parts = [x]\nif x.sum() > 0:\n    parts.append(x)\nreturn parts": "changes `parts`",
    "out = {}\nif x.sum() > 0 and x.max() < 3:\n    out['a'] = x\nreturn out": "changes `out['a']`",
    "if x.sum() > 0:\n    return x, x\nreturn x, x, x": "how many items",
    "while x.sum() > 0:\n    x = x[1:]\nreturn x": "changes the shape",
    "i = 0\nwhile x[:i].sum() < 1:\n    i += 1\nreturn i": "cannot be traced",
    "if x.sum() > 0:\n    print('positive')\nreturn x": "prints",
    "return jnp.zeros(int(x.sum()))": "needs the value",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_cannot_be_traced_is_refused_and_left_as_it_is(body):
    source = HEADER + "@jax.jit\ndef model(x):\n    " + body.replace("\n", "\n    ") + "\n"
    text, findings = rewrite_source(source)
    assert text == source
    assert any(f.status == "refused" and REFUSED[body] in f.reason and f.advice for f in findings), findings


@pytest.mark.parametrize(("axes", "is_mapped"), [("0", True), ("-1", True), ("(-1,)", True), ("(None,)", False)])
def test_an_argument_is_traced_if_vmap_maps_it(axes, is_mapped):
    source = f"{HEADER}def sign(x):\n    return 1.0 if x > 0 else 2.0\n\nsigns = jax.vmap(sign, in_axes={axes})\n"
    assert (rewrite_source(source).text != source) == is_mapped
