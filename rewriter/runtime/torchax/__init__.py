"""Workarounds for what torchax lacks or gets wrong. Under any other tracer they do nothing."""
