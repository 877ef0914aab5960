"""The analysis of code that is written in JAX: what is traced, and what has to stay a Python value."""
