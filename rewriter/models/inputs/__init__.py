"""Inputs for a model, worked out from its forward signature and its configuration."""

from rewriter.models.inputs.infer import Inputs, infer_inputs
from rewriter.models.inputs.traits import Traits

__all__ = ["Inputs", "Traits", "infer_inputs"]
