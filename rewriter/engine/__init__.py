"""Runs rules over functions until nothing more changes."""
