"""Rules for code that is written in JAX. What they write needs jax alone."""
