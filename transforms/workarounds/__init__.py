"""Ordinary code that a tracer trips over, and its exact equivalents."""
