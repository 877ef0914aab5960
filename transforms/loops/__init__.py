"""Loops whose course depends on tensor values."""
