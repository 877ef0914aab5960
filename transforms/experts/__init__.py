"""Loops and guards that skip the experts, heads or modalities that got no rows."""
