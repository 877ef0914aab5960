"""How a JAX rule and its examples are declared."""

from __future__ import annotations

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from rewriter.engine.rule import Example, Outcomes, Rule, Stage, rule
from rewriter.jax_source.subject import JaxSubject

_IMPORTS = {"jax.": "import jax", "jnp.": "import jax.numpy as jnp", "tl.": "from trax import layers as tl"}


@dataclasses.dataclass(frozen=True)
class JaxExample(Example):
    """`forward` is the body of the function `model(x)`, and `outside` stands above it."""

    def source(self) -> str:
        blocks = [inspect.cleandoc("\n" + code) for code in (self.outside, self.forward)]
        code = [blocks[0], f"def model(x):\n{textwrap.indent(blocks[1], '    ')}"]
        imports = ["import flax.linen as nn"] if "nn.Module" in self.outside else []
        imports += [line for prefix, line in _IMPORTS.items() if prefix == "jax." or prefix in "".join(code)]
        return "\n\n\n".join(filter(None, ["\n".join(imports), *code])) + "\n"


def jax_rule(stage: Stage, **examples: Any) -> Callable[[Callable[[JaxSubject], Outcomes]], Rule]:
    return rule(stage, ("jax",), dialect="jax", **examples)  # type: ignore[return-value]
