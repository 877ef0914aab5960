"""Code that runs, or should run, only in eager mode."""
