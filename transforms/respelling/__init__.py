"""Operations that one tracer refuses, spelled otherwise for it. Those of jax are in `jax_gaps`."""
