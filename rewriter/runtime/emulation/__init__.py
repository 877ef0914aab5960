"""In-graph proxies for Python numbers, host lists, NumPy arrays and tensors whose size depends on data."""

# A proxy from any helper dispatches through the tables that this module fills.
from rewriter.runtime.emulation import proxy_calls as proxy_calls
