"""Trace a model on one call and replay it on the others, in a process of its own."""
