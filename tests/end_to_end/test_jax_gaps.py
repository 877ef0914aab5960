"""Each gap stops the original under jax, and not the rewritten model."""

import pytest
import transformers
from support.models import IS_V5

from rewriter.transforms.torchax.gaps import OPERATIONS

# What the original raises. An `AssertionError` is one of torchax's own, or says that the numbers differ.
ERRORS = {
    "fill_diagonal_": "AssertionError",
    "grouped_mm": "OperatorNotFound",
    "interpolate": "TypeError",
    "new_tensor": "AssertionError",
    "scaled_dot_product_attention": "AssertionError",
    "searchsorted": "TypeError",
    "take_along_dim": "RuntimeError",
    "topk": "AssertionError",
    "type_as": "AttributeError",
    "vmap": "AttributeError",
    "keywords": "TypeError",
    "indexed slice": "AttributeError",
    "constants": "AssertionError",
    "written constant": "AttributeError",
    "parametrization": "OperatorNotFound",
    "copied slice": "AttributeError",
    "written slice": "IndexError",
    "written view": "AssertionError",
    "views of all kinds": "AssertionError",
    "held views": "ConcretizationTypeError",
    "stored views": "AssertionError",
    "draws in a loop": "ConcretizationTypeError",
    "doubles": "ConcretizationTypeError",
}


@pytest.mark.parametrize("name", dict.fromkeys([*OPERATIONS, *ERRORS]))
def test_operations_and_constants(name, jax_process):
    assert jax_process.call("jax_gap_runs.error_before_the_rewrite", name) == ERRORS[name]


@pytest.mark.releases
def test_the_model_that_this_release_stops_at(jax_process):
    """Grouped expert products on 5.x, and a sliding window inside vmap on late 4.x."""
    if transformers.__version__.startswith("4.48."):
        pytest.skip("this release has neither")
    name, error = ("mixtral", "OperatorNotFound") if IS_V5 else ("mistral", "AttributeError")
    assert jax_process.call("jax_gap_runs.error_before_the_rewrite", name) == error
