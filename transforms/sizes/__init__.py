"""Unbacked sizes: numbers and shapes that come from tensor values, where the tracers are torch's own."""
