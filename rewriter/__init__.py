"""Rewrite models so that they trace."""
