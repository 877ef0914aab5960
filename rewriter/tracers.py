"""The tracers that a rewrite can serve, and the groups of them that rules and commands refer to."""

EVERY_TRACER = ("compile", "export", "onnx", "jax", "fx")
DEFAULT_TRACERS = ("compile", "export", "onnx", "jax")
"""What a rewrite serves if it is given no target."""
TORCH_COMPILERS = ("compile", "export", "onnx")
"""They take `torch.cond`, `.item()` and unbacked sizes, and `torch.compiler.is_compiling()` is true under them."""
EXPORTERS = ("export", "onnx")
"""They trace once for all sizes, and do not guard on Python values."""
DROPPING_STATE = ("export", "onnx", "jax")
"""They drop what `forward` writes to attributes."""
CHECKED_BY_DEFAULT = ("compile", "export")
