"""Branches on tensor values."""
