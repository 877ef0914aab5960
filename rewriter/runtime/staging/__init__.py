"""In-graph stand-ins for Python numbers, host lists, NumPy arrays and tensors whose size depends on data."""
