"""Finds and parses Python source, without running it."""
