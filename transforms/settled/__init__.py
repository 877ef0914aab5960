"""Work that is done once, or that has nothing to do, and that a tracer trips over all the same."""
