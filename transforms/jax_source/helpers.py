"""The functions that a rewrite copies into a JAX file. They are read as text, and their imports become the file's."""

# mypy: allow-untyped-defs


def _cond(test, if_true, if_false, *operands, broadcast=False):
    """`jax.lax.cond`, where one side may give a Python number and the other an array. Added by trace-rewriter."""
    import jax

    if not isinstance(test, jax.core.Tracer):
        return if_true(*operands) if test else if_false(*operands)
    forms = [jax.eval_shape(side, *operands) for side in (if_true, if_false)]

    def align(value, first, second):
        value = jax.numpy.asarray(value, jax.numpy.result_type(first, second))
        return jax.numpy.broadcast_to(value, first.shape or second.shape) if broadcast and not value.shape else value

    def aligned(side):
        return lambda *operands: jax.tree_util.tree_map(align, side(*operands), *forms)

    return jax.lax.cond(jax.numpy.reshape(test, ()), aligned(if_true), aligned(if_false), *operands)


def _while_loop(keep_going, step, *state):
    """`jax.lax.while_loop`, with gradients for up to 1024 steps and NaN gradients beyond. Added by trace-rewriter."""
    import jax

    while not isinstance(test := keep_going(*state), jax.core.Tracer):
        if not test:
            return state
        state = step(*state)

    def goes_on(state):
        return jax.numpy.reshape(keep_going(*state), ()).astype(bool)

    def replay(state, levels):
        def some_steps(state, _):
            return jax.lax.cond(goes_on(state), lambda state: replay(state, levels - 1), tuple, state), None

        return jax.lax.scan(jax.checkpoint(some_steps), state, None, length=32)[0] if levels else step(*state)

    # Reverse mode cannot pass a while_loop, so gradients come from a scan. Without them, jit drops the scan.
    @jax.custom_jvp
    def result(value, replayed, scale):
        return value

    def with_gradient(value, replayed):
        return result(value, replayed, scale) if jax.numpy.issubdtype(value.dtype, jax.numpy.inexact) else value

    result.defjvp(lambda primals, tangents: (result(*primals), tangents[1] * primals[2]))
    end = jax.lax.while_loop(goes_on, lambda state: step(*state), state)
    start = jax.tree_util.tree_map(lambda first, last: jax.numpy.asarray(first, last.dtype), state, end)
    replayed = replay(start, levels=2)
    scale = jax.numpy.where(goes_on(replayed), jax.numpy.nan, 1.0)
    return jax.tree_util.tree_map(with_gradient, jax.lax.stop_gradient(end), replayed)


def _jit_layer(layer, jit):
    """Compile a Trax layer: its weights, state and key go in, and its state comes out. Added by trace-rewriter."""
    compiled = jit(layer.pure_fn)

    def make_keys(layer):
        # A layer makes its key when that is first read, which must not happen inside the trace.
        return [layer.rng, *map(make_keys, layer.sublayers)]

    def call(x, weights=None, state=None, rng=None):
        make_keys(layer)
        if state is not None:
            layer.state = state
        weights = layer.weights if weights is None else weights
        outputs, layer.state = compiled(x, weights, layer.state, layer.rng if rng is None else rng)
        return outputs

    return call
