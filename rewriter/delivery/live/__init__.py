"""Rewrites a built model in place, without touching any class or function that others share."""
