"""The built-in rules: one per file, grouped by kind."""
