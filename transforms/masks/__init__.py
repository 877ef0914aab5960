"""Shortcuts for a mask that masks nothing, and the proof that a traced model can do without them."""
