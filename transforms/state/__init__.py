"""Attributes that a forward pass writes."""
