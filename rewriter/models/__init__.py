"""From a MODEL argument to a live model. Importing this package loads neither torch nor transformers.

add_model_arguments(parser)
model = load_model(ModelSpec.from_arguments(parser.parse_args()))
"""

from rewriter.models.resolve import load_model
from rewriter.models.spec import ModelSpec, add_model_arguments

__all__ = ["ModelSpec", "add_model_arguments", "load_model"]
