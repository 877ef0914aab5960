"""What the rewriter knows of jax, Flax and Trax. No other file in the analysis names their functions."""

from __future__ import annotations

import dataclasses

from rewriter.analysis.contracts import words

PACKAGES = words("jax flax trax optax chex tensorflow")
"""Described by these tables, and never read."""


@dataclasses.dataclass(frozen=True)
class Transform:
    """A function that takes a function, or a Flax module's class, and traces it."""

    numbers: str = ""
    """Its keyword for the positions of static arguments."""
    names: str = ""
    """Its keyword for their names."""
    compiles: bool = False
    """It hashes static arguments, and accepts positions that a call does not fill."""
    self_at: int | None = None
    """For Flax's lifted transforms, the position that the module counts as."""
    maps: bool = False
    differentiates: bool = False

    @property
    def infers_names(self) -> bool:
        """Return whether a static position also covers the same argument passed by keyword."""
        return bool(self.names) and self.self_at is None


def _each(names: str, transform: Transform) -> dict[str, Transform]:
    return dict.fromkeys(names.split(), transform)


JIT = Transform("static_argnums", "static_argnames", compiles=True)
TRANSFORMS = {
    **_each("jax.jit jax.experimental.pjit.pjit flax.nnx.jit trax.fastmath.jit", JIT),
    **_each("jax.pmap flax.nnx.pmap", Transform("static_broadcasted_argnums", compiles=True)),
    **_each("jax.checkpoint jax.remat jax.ad_checkpoint.checkpoint flax.nnx.remat", Transform("static_argnums")),
    **_each("flax.linen.jit", dataclasses.replace(JIT, self_at=0)),
    **_each("flax.linen.remat flax.linen.checkpoint", Transform("static_argnums", self_at=0)),
    **_each("flax.linen.partitioning.remat", Transform("static_argnums", self_at=-1)),
    **_each("jax.vmap flax.nnx.vmap trax.fastmath.vmap", Transform(maps=True)),
    **_each("flax.linen.vmap flax.linen.scan flax.linen.partitioning.scan_with_axes", Transform(self_at=0)),
    **_each(
        "jax.grad jax.value_and_grad jax.jacfwd jax.jacrev jax.jacobian jax.hessian flax.nnx.grad "
        "flax.nnx.value_and_grad trax.fastmath.grad trax.fastmath.value_and_grad",
        Transform(differentiates=True),
    ),
}
LIFTED_JIT_SHIFT = 2
"""`nn.jit` adds this to each static position. Around a function, jax then checks the sum against its signature."""
PARTIALS = words("functools.partial jax.tree_util.Partial")
# Each of these traces the functions that it is given. The number says how many of their parameters are modules.
CONTROL_FLOW = {
    **dict.fromkeys((f"jax.lax.{name}" for name in words("cond switch while_loop fori_loop scan map")), 0),
    **dict.fromkeys(words("flax.nnx.cond trax.fastmath.cond trax.fastmath.scan trax.fastmath.fori_loop"), 0),
    **dict.fromkeys(words("flax.linen.cond flax.linen.switch flax.linen.while_loop"), 1),
}
CALLBACKS = words("jax.pure_callback jax.debug.callback jax.experimental.io_callback")
EAGER_CONTEXTS = words("jax.ensure_compile_time_eval jax.disable_jit")
TRACER = "Tracer"
"""How the name of each class of tracers ends."""
TRACER_ERRORS = ("Concretization", TRACER)
# The functions that a rewrite adds to a file, by name, and what each stands for.
HELPERS = {"_cond": "jax.lax.cond", "_while_loop": "jax.lax.while_loop", "_jit_layer": "trax.layers.Accelerate"}
HELPER_MARK = "Added by trace-rewriter."

# Results
ARRAY_PREFIXES = tuple(
    words(
        "jax.numpy. jax.nn. jax.lax. jax.random. jax.scipy. jax.image. jax.ops. jax.device_put flax.linen. flax.nnx. "
        "trax.fastmath. optax. einops."
    )
)
STATIC_PREFIXES = tuple(words("jax.nn.initializers. flax.linen.initializers. trax.fastmath.is_ trax.fastmath.backend"))
STATIC_FUNCTIONS = words(
    "ndim size shape isscalar iscomplexobj isrealobj isdtype issubdtype finfo iinfo dtype result_type promote_types "
    "can_cast broadcast_shapes axis_size device_count local_device_count global_device_count process_index "
    "process_count default_backend devices local_devices"
)
TREE_MAPS = words("jax.tree.map jax.tree_map jax.tree_util.tree_map trax.fastmath.nested_map")
CHOOSERS = words("flax.linen.merge_param flax.linen.module.merge_param")
"""They return one of their arguments."""
ARRAY_METHODS = words(
    "sum mean max min prod std var any all argmax argmin cumsum cumprod reshape transpose swapaxes squeeze ravel "
    "flatten astype clip round dot take repeat argsort"
)
UPDATES = words("set add subtract multiply divide power get")
"""The methods of `x.at[i]`."""
ARRAY_ATTRIBUTES = words("at T mT real imag")
REDUCTIONS = words(
    "sum mean max min amax amin prod std var any all argmax argmin norm median count_nonzero nanmean nansum nanmax "
    "nanmin logsumexp"
)
FILLED = words("zeros ones empty full")
SCALAR_RESULTS = words("allclose array_equal vdot")
# Cheap, defined everywhere, shaped like their broadcast arguments, and a zero gradient stays zero.
HARMLESS = words(
    "abs negative sign maximum minimum clip relu floor ceil round zeros_like ones_like full_like nan_to_num where "
    "isnan isinf isfinite logical_and logical_or logical_not stop_gradient add subtract"
)
ELEMENTWISE = HARMLESS | words("exp log log1p sqrt square sin cos tanh sigmoid gelu silu softplus softmax power")

# Arguments that must be Python values: by position, as a function; as a method, one position earlier.
STATIC_POSITIONS = {
    **dict.fromkeys(FILLED, (0,)),
    **dict.fromkeys(words("arange eye"), (0, 1, 2)),
    **dict.fromkeys(words("reshape transpose swapaxes moveaxis"), (1, 2, 3, 4, 5, 6)),
    **dict.fromkeys(words("broadcast_to expand_dims squeeze tile repeat split pad top_k one_hot"), (1,)),
    **dict.fromkeys(words("normal uniform randint concatenate stack softmax log_softmax") | REDUCTIONS, (1,)),
    **dict.fromkeys(words("linspace bernoulli dynamic_slice"), (2,)),
}
STATIC_KEYWORDS = words(
    "axis axes shape keepdims num num_classes num_segments size length dtype mode approximate is_causal "
    "use_running_average deterministic train training decode mutable"
)
NUMBER_BUILTINS = words("builtins.int builtins.bool builtins.min builtins.max builtins.abs")

# Modules
LINEN, NNX, TRAX = "flax.linen.", "flax.nnx.", "trax."
ENTRIES = {LINEN: "__call__", NNX: "__call__", TRAX: "forward"}
TRAX_LAYERS = ("trax.layers.", "trax.models.")
TRAX_MEMBERS = words("pure_fn init_from_file sublayers weights_and_state_signature")
TRAX_TRAINERS = ("training.Loop", "Accelerate")
TRAX_THREADED = words("state weights rng")
"""The attributes that `pure_fn` passes in and puts back."""
SETTING_UP = words("__init__ __post_init__ setup init_weights_and_state")
APPLY_KEYWORDS = words("rngs method mutable capture_intermediates")
MAKES_VARIABLE = words("param variable")
WRITES_VARIABLE = words("variable put_variable sow perturb")
DRAWS = "make_rng"
MODULE_FACTS = words("is_initializing has_variable has_rng is_mutable_collection")
DRAWING_LAYERS = words("Dropout MultiHeadDotProductAttention MultiHeadAttention SelfAttention")
STATEFUL_LAYERS = words("BatchNorm SpectralNorm")

# Leaving the device
TRANSFERS = words("jax.device_get trax.layers.on_cpu trax.layers.acceleration.on_cpu")
CONVERSIONS = words("numpy.asarray numpy.array builtins.float builtins.int")
PLACEMENT = "jax.device_put"
