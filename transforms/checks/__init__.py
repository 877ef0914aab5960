"""Checks of input values."""
