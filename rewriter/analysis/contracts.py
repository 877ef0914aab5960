"""What the rewriter knows of other libraries, as tables. `helpers.py` has those for its own runtime."""

from __future__ import annotations

import sys
from typing import NamedTuple

from rewriter.tracers import EVERY_TRACER, TORCH_COMPILERS


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRACERS = frozenset(EVERY_TRACER)
EAGER = words("eager")
RUNTIME = "rewriter.runtime"

# Code that is described by the tables below, and never read.
_OPAQUE = (
    *words("torch torchax torchvision numpy scipy jax flax einops accelerate kernels huggingface_hub packaging"),
    *words("rewriter transformers.cache_utils transformers.configuration_utils transformers.utils.logging"),
)


# With no live model to name the back end in use, text is read without these tools, kernels and tables of losses.
UNREAD_IN_TEXT = tuple(
    words(
        "safetensors. transformers.model_debugging_utils. transformers.integrations.hub_kernels. "
        "transformers.integrations.npu_flash_attention. transformers.utils.auto_docstring. transformers.utils.doc. "
        "transformers.loss.loss_utils.LOSS_MAPPING."
    )
)
# What these modules do while a model is built sets nothing that a forward pass computes with.
BOOKKEEPING = words("transformers.modeling_utils")


def is_opaque(module: str) -> bool:
    """Return whether the analysis knows a module by these tables alone, and never reads its source."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names and top not in ("__main__", "test", "code", "types"):
        return True
    return any(module == name or module.startswith(f"{name}.") for name in _OPAQUE)


# Tests for a tracer, and the tracers under which each is true.
COMPILING = frozenset(TORCH_COMPILERS)
EXPORTING = "torch.compiler.is_exporting"
GUARDS = {
    "torch.compiler.is_compiling": COMPILING,
    "torch._dynamo.is_compiling": COMPILING,
    "torch._dynamo.external_utils.is_compiling": COMPILING,
    "torch._utils.is_compiling": COMPILING,
    "torch.compiler.is_dynamo_compiling": words("compile"),
    EXPORTING: words("export onnx"),
    "torch.onnx.is_in_onnx_export": words("onnx"),
}
NEVER_WHEN_TRACED = words("torch.jit.is_tracing torch.jit.is_scripting")
GUARD_TYPES = {"Proxy": words("fx"), "Tracer": words("jax")}

ARRAY_PACKAGES = ("torch.", "jax.", "einops.")
STATIC_PREFIXES = tuple(
    words(
        "torch.is_ torch.get_ torch.set_ torch.are_ torch.cuda. torch.xpu. torch.mps. torch.backends. torch.jit. "
        "torch.compiler. torch._dynamo. torch.amp. torch.onnx. torch.distributed.is_ torch.distributed.get_ "
        "torch._C._get torch._check torch._assert torch.fx. torch.utils._pytree. torch.accelerator. "
        "torch.npu. torch.mlu. torch.musa. torch.hpu. torch.version. torch.__version__"
    )
)
TREE_MAPS = ("torch.utils._pytree.tree_map",)
STATIC_FUNCTIONS = words(
    "finfo iinfo device dtype result_type promote_types can_cast no_grad enable_grad inference_mode autocast "
    "Generator manual_seed issubdtype"
)
SHAPE_FUNCTIONS = words("size numel nelement stride Size sym_int sym_float sym_max sym_min broadcast_shapes shape")
STATIC_MEMBERS = words(
    "dtype device ndim dim ndimension requires_grad is_cuda is_meta is_cpu is_nested is_sparse layout is_leaf "
    "is_floating_point is_complex is_contiguous element_size data_ptr get_device grad_fn training"
)
TENSOR_ATTRIBUTES = words("T mT H mH data real imag values indices")

# Operations by their last name, as functions and as methods.
# Each of these may return memory that its first argument holds.
VIEWS = words(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute t movedim swapaxes expand "
    "expand_as broadcast_to narrow select unbind chunk split diagonal unfold detach contiguous to type type_as float "
    "double half bfloat16 long int bool cpu cuda as_tensor"
)
MAY_RETURN_SELF = words(
    "contiguous to type type_as float double half bfloat16 long int bool cpu cuda as_tensor flatten"
)
RESHAPING_IN_PLACE = words("unsqueeze_ squeeze_ transpose_ t_ swapaxes_ swapdims_")
# These read only the shape, dtype and device of their first argument.
LIKES = words(
    "zeros_like ones_like full_like empty_like rand_like randn_like randint_like new_zeros new_ones new_full "
    "new_empty new_tensor"
)
# These read only the shape, dtype and device of their other arguments.
CASTS = words("to type_as expand_as view_as reshape_as")
# Cheap, defined for all values, and a zero gradient stays zero: a branch may run them needlessly.
CHEAP_AND_SAFE = (
    VIEWS
    | (LIKES - words("rand_like randn_like randint_like"))
    | words(
        "tensor zeros ones full empty arange linspace eye clone cat concat concatenate stack repeat tile flip roll "
        "tril triu where masked_fill fill zero copy add sub neg abs sum mean cumsum max min amax amin maximum minimum "
        "clamp clamp_min clamp_max clip relu nan_to_num floor ceil round sign argmax argmin any all eq ne lt le gt ge "
        "isnan isinf isfinite isclose logical_and logical_or logical_not logical_xor count_nonzero diff array asarray "
        "astype pad"
    )
)
# Cheap and defined for all values, but a zero gradient times an infinite slope is NaN.
UNBOUNDED_SLOPE = words(
    "mul div true_divide pow square sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 sin cos tanh sigmoid softmax "
    "log_softmax softplus silu gelu lerp norm normalize std var prod outer logspace"
)
# The slope of these is infinite, or not defined, for some finite arguments.
SINGULAR = words("div true_divide log log1p log2 log10 sqrt rsqrt reciprocal std acos asin atanh logit inverse")
FINITENESS_TESTS = words("isnan isinf isfinite")
SAMPLERS = words(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson uniform "
    "exponential random gumbel_softmax rrelu"
)
DROPOUTS = words("dropout dropout1d dropout2d dropout3d Dropout Dropout1d Dropout2d Dropout3d")
# What torch's schemas and samples do not show. The rest is in `operators.json`.
ALLOCATING = words("interpolate one_hot index_select embedding rms_norm")
ALIASING_ALONE = words("einsum asarray")
"""With just one tensor, these may return a view of it."""
DRAWING = words("sample rsample sample_n cauchy geometric log_normal")
ALWAYS_DRAWING_LAYERS = words("FractionalMaxPool2d FractionalMaxPool3d")
# The position and the keyword of an argument.
DRAWING_IF = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}
READING = words("ctc_loss cov lstsq")
READING_LAYERS = words("CTCLoss GaussianNLLLoss")
SPARSE = words("to_sparse to_sparse_csr to_sparse_csc to_sparse_coo sparse_coo_tensor sparse_csr_tensor")
READING_UNLESS = {"one_hot": (1, "num_classes")}
_STATISTICS = ((1, "running_mean"), (2, "running_var"))
HIDDEN_WRITES: dict[str, tuple[tuple[int, str] | None, tuple[tuple[int, str], ...]]] = {
    "batch_norm": (None, _STATISTICS),
    "instance_norm": (None, _STATISTICS),
    "native_batch_norm": (None, ((3, "running_mean"), (4, "running_var"))),
    **dict.fromkeys(words("embedding embedding_bag"), ((3, "max_norm"), ((1, "weight"),))),
}
"""The argument that turns the writes on, if any, and the arguments that are written."""
# Of the calls into torch whose result is dropped, these leave nothing behind that a later result depends on.
IDLE_PREFIXES = tuple(
    words("torch._check torch._assert torch._dynamo. torch.compiler. torch.sym_constrain torch.cuda.synchronize")
    | words("torch.cuda.empty_cache torch.cuda.nvtx.")
)
CHECKPOINT = "torch.utils.checkpoint.checkpoint"
MAPS = words("builtins.map builtins.filter")
"""These call their first argument with the items of the others."""
CHECKPOINT_OPTIONS = words("use_reentrant preserve_rng_state context_fn determinism_check debug early_stop")
MEMOIZERS = words("functools.lru_cache functools.cache")
MEMOIZED_FUNCTION, MEMOIZED_METHOD = MEMOIZED = ("functools.memoized_function", "functools.memoized_method")
"""In a built model, what those give for a function that calls torch and draws nothing. Its source is not read."""
SCRIPTERS = words("torch.jit.script torch.jit.script_method torch.jit.script_if_tracing")
IN_PLACE_UNDER_JAX = words("type_as")
RECURRENT_LAYERS = words("LSTM GRU RNN")
PACK_PADDED, PAD_PACKED = "torch.nn.utils.rnn.pack_padded_sequence", "torch.nn.utils.rnn.pad_packed_sequence"
PACKERS = (PACK_PADDED, "torch.nn.utils.rnn.pack_sequence")
CONVERSIONS = words("to float half bfloat16 double")
RESAMPLERS = words("torch.nn.functional.interpolate")
RUNNING_STATISTICS = words("running_mean running_var num_batches_tracked")
# Methods that say that their receiver is a tensor, whatever else is known of it.
TENSOR_METHODS = (
    CHEAP_AND_SAFE | UNBOUNDED_SLOPE | words("item tolist numpy nonzero gather topk argsort bincount unique median")
) - words("copy add sub split select type pad fill array round")
SEQUENCE_RESULTS = words("unbind chunk split tensor_split meshgrid broadcast_tensors")
MODULE_CONTAINERS = words("ModuleList ModuleDict Sequential ParameterList ParameterDict")
TENSOR_CLASSES = words("Parameter Buffer Tensor LongTensor FloatTensor BoolTensor IntTensor Array ndarray")
CONTAINER_WRITES = words(
    "append extend insert pop remove clear update setdefault add sort reverse popitem discard "
    "appendleft extendleft popleft rotate move_to_end"
)
WRITING_OPERATORS = words(
    "setitem delitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift iconcat"
)
# The position of the `inplace` parameter, in the functions of `torch.nn.functional` that have one.
INPLACE_POSITIONS = {
    **dict.fromkeys(words("relu relu6 selu hardsigmoid hardswish silu mish"), 1),
    **dict.fromkeys(words("elu celu leaky_relu"), 2),
    **dict.fromkeys(words("hardtanh threshold dropout dropout1d dropout2d dropout3d"), 3),
    **dict.fromkeys(words("alpha_dropout feature_alpha_dropout"), 3),
    "rrelu": 4,
}
ACTIVATIONS = words("ReLU ReLU6 SELU Hardsigmoid Hardswish SiLU Mish ELU CELU LeakyReLU Hardtanh Threshold RReLU")
"""The layers whose only bool argument is `inplace`."""
MODULE_WRITES = words("train eval apply load_state_dict requires_grad_ zero_grad add_module register_parameter")
MODULE_ADDITIONS = words("append extend insert register_forward_hook register_forward_pre_hook")
SEEDING = words("manual_seed manual_seed_all set_rng_state set_state fork_rng")
MODULE_TENSORS = words("parameters buffers named_parameters named_buffers get_parameter get_buffer state_dict")
# A traced model gives the same results whether these run or not.
IDLE_METHODS = words("flatten_parameters")

# Each of torch's checks, and the position of its condition.
CHECKS = {
    "torch._check_tensor_all": 0,
    "torch._check_tensor_all_with": 1,
    "torch._check": 0,
    "torch._check_value": 0,
    "torch._check_index": 0,
    "torch._check_with": 1,
    "torch._assert": 0,
    "torch._assert_async": 0,
}
# Calls that give a Python bool from tensor values.
TENSOR_PREDICATES = words("equal allclose is_nonzero")
ATTENTION = ("torch.nn.functional.scaled_dot_product_attention", "attn_mask", 3)
FLAG_KEYWORDS = words("is_causal largest descending align_corners antialias unbiased")
"""Bool arguments of torch's functions that leave the shape of the result as it is."""
ATTENTION_OPTIONS = ("attn_mask", "dropout_p", "is_causal")
# The masks of torch's attention, and the bool that masks nothing in each. In a floating-point mask that is zero.
NEUTRAL_MASKS = {
    ATTENTION[0]: {"attn_mask": True},
    "torch.nn.MultiheadAttention": {"attn_mask": False, "key_padding_mask": False},
}
# Each element of their result is one of their first argument, perhaps in another dtype.
KEEP_VALUES = VIEWS - words("unbind chunk split") | words("clone repeat tile repeat_interleave flip roll")
CONSTANT_FILLS = {
    **dict.fromkeys(words("zeros zeros_like new_zeros"), 0),
    **dict.fromkeys(words("ones ones_like new_ones"), 1),
}
MASK = "mask"
"""A parameter with this in its name needs no gradient."""
INFINITIES = words("math.inf torch.inf numpy.inf")
HALF_PRECISION = words("half float16 bfloat16 autocast")
# These call their first argument with the others.
CHECKPOINTERS = words("checkpoint _gradient_checkpointing_func")
# In transformers, the positions of the query's tokens: one each, and from 0 unless a cache holds earlier ones.
QUERY_POSITIONS = words("cache_position")


class Attention(NamedTuple):
    """How an attention function is called."""

    query: int
    """The position of the query, which the key and the value follow."""
    mask: str
    dropout: str
    keywords: frozenset[str | None]
    """The keywords whose meaning is known. `None` stands for `**kwargs`."""
    joined: int
    """The dimension of the sequence in the result."""
    gives_weights: bool


TORCH_ATTENTION = Attention(0, "attn_mask", "dropout_p", words("attn_mask dropout_p is_causal scale"), 2, False)
ATTENTION_TABLE = "ALL_ATTENTION_FUNCTIONS"
TABLE_ATTENTION = Attention(
    1, "attention_mask", "dropout", words("attention_mask dropout is_causal scaling") | {None}, 1, True
)

# The methods of transformers' `Cache` and its layers that `copy_` into their state: from a slice that they take
# themselves, or from an argument. They are known by name, since a cache arrives as an argument of unknown class.
CACHE_COPIES_SLICE = words("update_conv_state")
CACHE_COPIES_ARGUMENT = words("update_recurrent_state update_compressed_states")

# The helpers that a transformers checkout may have, and the modules from which its models import them.
UPSTREAM_CHECK = "torch_compilable_check"
UPSTREAM_GUARD = "is_torchdynamo_compiling"
UPSTREAM_HELPERS = dict.fromkeys(
    (UPSTREAM_CHECK, UPSTREAM_GUARD), ("transformers.utils", "transformers.utils.import_utils")
)
PLAIN_ERRORS = words("ValueError RuntimeError IndexError TypeError NotImplementedError")

LOGGER = "logging.Logger"
LOGGER_FACTORIES = words("getLogger get_logger")
LOG_METHODS = words("debug info warning warn error exception critical log warning_once info_once warning_advice")
LOG_FUNCTIONS = words("builtins.print warnings.warn pprint.pprint sys.stdout.write sys.stderr.write")
HOST_RANDOM = ("random.", "numpy.random.")
OUTSIDE_WORLD = tuple(
    words(
        "builtins.open builtins.input builtins.exec builtins.eval builtins.locals builtins.vars builtins.next "
        "os.path. os.listdir os.remove os.system subprocess. shutil. pathlib. pickle. json.load time. torch.load "
        "torch.save numpy.load numpy.save torch.manual_seed torch.distributed.all_ torch.distributed.barrier"
    )
)

# Attributes of a module that a training loop turns on and off, and the model's methods that do so.
TRAINING_SWITCHES = {"training": "train", "gradient_checkpointing": "_set_gradient_checkpointing"}

CONFIG = "config"
# The libraries whose loaders build a model on the meta device, and leave its non-persistent buffers uninitialized.
BUILDS_ON_META = ("transformers", "diffusers", "accelerate")
# Attributes that every module has, or that transformers and PEFT look for on any. A new one must not take their names.
PROBED_ATTRIBUTES = words(
    "base_model bias decoder embeddings encoder gradient_checkpointing has_bias has_gate in_features is_causal "
    "is_quantized language_model layer_idx lm_head loss_type model module num_key_value_groups out_features "
    "quantization_method scalar_embed_scale sinks sliding_window weight apply buffers children compile eval "
    "float half modules parameters train training type"
)
# Configuration fields that transformers, or its users, assign after a model is built.
MUTABLE_CONFIG = words(
    "use_cache return_dict use_return_dict output_attentions output_hidden_states output_router_logits torchscript "
    "problem_type num_labels id2label label2id loss_type vocab_size decoder_vocab_size pad_token_id bos_token_id "
    "eos_token_id sep_token_id decoder_start_token_id image_token_id image_token_index video_token_id "
    "video_token_index tie_word_embeddings tie_encoder_decoder is_decoder is_encoder_decoder add_cross_attention "
    "is_causal dtype torch_dtype max_position_embeddings max_length num_beams pruned_heads gradient_checkpointing "
    "rope_scaling rope_parameters rope_theta partial_rotary_factor original_max_position_embeddings sliding_window "
    "layer_types cache_implementation pretraining_tp chunk_size_feed_forward apply_spec_augment quantization_config "
    "name_or_path architectures attention_type num_hidden_layers custom_pipelines"
)

# Where values leave the graph, and where shapes come from values.
READERS = words("item tolist numpy")
FINDERS = words("nonzero argwhere unique unique_consecutive flatnonzero")
SELECTORS = FINDERS | words("masked_select")
# Which arguments are sizes or positions, not counting the tensor operated on: a first position, and keywords.
_SIZES = (0, words("size shape"))
SIZE_ARGUMENTS = {
    **dict.fromkeys(words("zeros ones empty rand randn new_zeros new_ones new_empty full new_full"), _SIZES),
    **dict.fromkeys(words("view reshape expand repeat pad"), _SIZES),
    **dict.fromkeys(words("split tensor_split"), (0, words("split_size split_size_or_sections"))),
    **dict.fromkeys(words("topk kthvalue"), (0, words("k"))),
    **dict.fromkeys(words("tril triu"), (0, words("diagonal"))),
    "arange": (0, words("start end")),
    "roll": (0, words("shifts")),
    "narrow": (1, words("start length")),
    "select": (1, words("index")),
    "repeat_interleave": (0, words("repeats")),
}
SAME_SHAPE = words("tril triu roll select kthvalue")
"""Those of `SIZE_ARGUMENTS` whose result has a static shape all the same."""
FACTORIES = words("zeros ones empty rand randn full arange tensor as_tensor LongTensor FloatTensor IntTensor")
FROM_LISTS = words("torch.tensor torch.as_tensor")
FULL_REDUCTIONS = words("sum mean max min amax amin argmax argmin prod any all std var norm median count_nonzero")
INTO_FIRST = words(
    "index_add index_copy index_fill index_put scatter scatter_add scatter_reduce masked_scatter to type_as type"
)
"""Their result has the shape of their first argument."""
MASK_MAKERS = words(
    "bool eq ne lt le gt ge greater greater_equal less less_equal not_equal isnan isinf isfinite isin isclose "
    "isneginf isposinf any all logical_and logical_or logical_not logical_xor BoolTensor"
)
KEEP_DTYPE = VIEWS - words("float double half bfloat16 long int type_as") | words(
    "clone repeat tile cat concat stack flip roll tril triu gather index_select pad masked_fill scatter numpy copy "
    "zeros_like ones_like full_like new_zeros new_ones new_full from_numpy"
)
# What is certain of a result, whatever the arguments are. A `dtype` argument overrides these.
SAME_DTYPE = words(
    "view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute t movedim expand expand_as "
    "narrow select detach contiguous cpu cuda clone repeat flip roll tril triu gather index_select masked_fill abs "
    "neg relu sign nan_to_num amax amin zeros_like ones_like full_like new_zeros new_ones new_full item"
)
INTEGER_RESULTS = words("long int argmax argmin argsort nonzero count_nonzero numel nelement dim")
FLOATING_RESULTS = words(
    "float double half bfloat16 softmax log_softmax sigmoid tanh exp log log2 log10 log1p sqrt rsqrt sin cos mean "
    "std var norm gelu silu softplus normalize layer_norm"
)
POINTWISE = words("abs neg relu sign nan_to_num clamp clip clamp_min clamp_max clone detach zeros_like ones_like")
"""With numbers for their other arguments, these keep the shape of a tensor, and its dtype if that is floating."""
POINTWISE_TESTS = words("isnan isinf isfinite logical_not bool")
CONTIGUOUS_RESULTS = words("tensor zeros ones full arange linspace eye new_zeros new_ones new_full linear bmm mm")
CONTIGUOUS_LAYERS = words("Linear Embedding")
FLOATING_LAYERS = CONTIGUOUS_LAYERS | words("LayerNorm RMSNorm GroupNorm Conv1d Conv2d Conv3d GELU Tanh Sigmoid")
"""Layers whose result is a new floating tensor."""
ROUNDING = words("ceil floor trunc")
# The operators and assertions by which a graph follows tensor values.
GRAPH_CONTROL = words("torch.cond torch.where torch.while_loop torch._assert_async torch._check")
NUMPY_COUNTING = words("numpy.lcm numpy.gcd numpy.ceil numpy.floor")
GROUPED_OPERATORS = r"torch\.ops\.\w+\.grouped_mm\w*"
GROUPING = "itertools.groupby"
SPLITTERS = words("split split_with_sizes")
NUMBER_BUILTINS = words("int float bool round max min any all sorted set divmod pow")
SEQUENCE_BUILTINS = words("len sum list tuple reversed enumerate zip next")
DICTIONARIES = words("builtins.dict collections.OrderedDict")
HOLDING = ("collections.", "dataclasses.", "functools.", "itertools.", "operator.getitem", "types.")
"""What these return may be, or hold, the very tensors that they are given."""
PLAIN_PYTHON = ("builtins.", "itertools.", "operator.", "functools.", "typing.", "copy.")
"""Library code that treats a proxy as it treats what that stands for."""

# Operations that give a tensor another length.
RESIZERS = words("pad interpolate adaptive_avg_pool1d adaptive_avg_pool2d")
FIXED_COUNTS = words("linspace logspace")
"""Export takes their number of steps for a constant."""
JOINERS = words("cat concat concatenate")
FILLERS = words("zeros ones empty full new_zeros new_ones new_empty new_full expand repeat")
# These can build a table whose rows do not depend on how many there are.
ROW_BY_ROW = (
    JOINERS
    | STATIC_MEMBERS
    | STATIC_FUNCTIONS
    | SHAPE_FUNCTIONS
    | (VIEWS - words("chunk unfold diagonal"))
    | (LIKES - words("rand_like randn_like randint_like"))
    | (UNBOUNDED_SLOPE - words("softmax log_softmax norm normalize std var prod logspace"))
    | (FILLERS - words("repeat"))
    | words(
        "arange linspace logspace eye tensor stack einsum ger matmul polar view_as_real view_as_complex tril triu "
        "where masked_fill fill clone add sub neg abs clamp clamp_min clamp_max minimum maximum floor ceil round sign "
        "logical_not repeat repeat_interleave register_buffer Parameter Buffer get_default_dtype"
    )
)

# What export and fullgraph trace on unbacked sizes and numbers, as measured on torch 2.13. All else may guard on one.
ELEMENTWISE = words(
    "add sub mul div true_divide floor_divide remainder neg abs pow square sqrt rsqrt reciprocal exp expm1 log log1p "
    "log2 log10 sin cos tanh erf sigmoid logsigmoid softplus silu gelu relu relu6 leaky_relu elu mish hardswish lerp "
    "clamp clamp_min clamp_max clip nan_to_num floor ceil round sign maximum minimum where masked_fill eq ne lt le gt "
    "ge greater greater_equal less less_equal not_equal isnan isinf isfinite logical_and logical_or logical_not "
    "logical_xor clone contiguous detach to type type_as float double half bfloat16 long int bool cpu cuda"
)
ELEMENTWISE_LAYERS = words("Identity ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Hardswish Sigmoid Tanh Softplus Dropout")
ROW_WISE_LAYERS = ELEMENTWISE_LAYERS | words("Linear LayerNorm RMSNorm Embedding")
"""Each row of the result depends on that row alone, and there may be no rows."""
UNBACKED_LAYERS = ROW_WISE_LAYERS | words(
    "Softmax LogSoftmax CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss BCEWithLogitsLoss KLDivLoss"
)
LOSSES = words(
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
UNBACKED_OPERATIONS = (
    ELEMENTWISE
    | LOSSES
    | LIKES
    | SELECTORS
    | STATIC_MEMBERS
    | STATIC_FUNCTIONS
    | words(
        "item tolist size numel nelement sym_max sym_min sym_int sym_float tensor zeros ones empty full arange fill "
        "zero copy view view_as reshape reshape_as flatten unsqueeze squeeze transpose permute t expand expand_as "
        "repeat repeat_interleave narrow split chunk unbind cat concat concatenate stack flip roll pad tril triu sum "
        "mean prod max min amax amin argmax argmin any all std var norm median count_nonzero cumsum sort argsort topk "
        "bincount isin gather index_select index_add index_copy index_put scatter scatter_add masked_scatter one_hot "
        "matmul mm bmm einsum linear embedding layer_norm rms_norm normalize dropout softmax log_softmax "
        "cosine_similarity kl_div as_tensor outer meshgrid scatter_reduce new_tensor"
    )
)
# What operations do on a tensor with no elements.
PRODUCTS = words("matmul mm bmm linear")
SAME_ELEMENTS = words("flatten squeeze unsqueeze view reshape")
KEEP_EMPTY = (SAME_ELEMENTS | JOINERS | DROPOUTS) | words(
    "view_as reshape_as unflatten expand repeat chunk split unbind stack zeros_like ones_like empty_like full_like "
    "embedding layer_norm rms_norm normalize softmax log_softmax glu"
)
DEFINED_WHEN_EMPTY = words("sum mean std var norm any all size len")
UNBOUNDED = words("div true_divide floor_divide remainder pow sqrt rsqrt reciprocal exp expm1 log log1p log2 log10")
"""Those of `ELEMENTWISE` that may give an infinite value or slope for finite arguments."""
HARMLESS = STATIC_MEMBERS | words("len range enumerate zip isinstance getattr hasattr item")
COUNTS = words("one_hot bincount count_nonzero numel nelement size len")
INDEXED_WRITES = {
    **dict.fromkeys(words("index_add index_copy index_fill scatter scatter_add scatter_reduce"), 2),
    **dict.fromkeys(words("index_put masked_fill masked_scatter"), 1),
}
"""The position of the index or the mask, after the tensor that is written."""
NOT_IN_ONNX = words("icdf polar")
"""Beside the derived table: the first calls `erfinv`, and few operations convert on what the second gives."""
GUARDING_IN_COND = words("cross_entropy nll_loss CrossEntropyLoss NLLLoss")
LITERALS = words("tensor as_tensor new_tensor asarray from_numpy Tensor LongTensor FloatTensor IntTensor BoolTensor")
TENSOR_SIZED = words("zeros ones empty full new_zeros new_ones new_empty new_full arange narrow repeat_interleave")
"""Those of `SIZE_ARGUMENTS` that take a tensor for a size."""
UNBACKED_PYTHON = words(
    "builtins.abs builtins.sum builtins.len builtins.list builtins.tuple builtins.zip builtins.enumerate "
    "builtins.reversed builtins.getattr builtins.hasattr builtins.isinstance itertools.accumulate typing.cast"
)
"""These do not ask for the value of an unbacked number that they are given, alone or in a list."""
