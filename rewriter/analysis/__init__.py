"""Answers questions about code, on `ast` and without running it: kinds of values, reach, liveness and effects."""
