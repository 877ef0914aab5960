"""A check's result as a table for the terminal, and as a web page."""
