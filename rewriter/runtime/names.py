"""Which helpers need the emulator."""

from __future__ import annotations

_CORE = (
    "is_tracing under_jax assert_true assert_false tensor_cond pin_buffers recurrent RecurrentWeights cached "
    "converted folded unfill"
).split()


def is_emulated(name: str) -> bool:
    return name not in _CORE
