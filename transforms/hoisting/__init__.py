"""Work that moves out of the forward pass. None of it blocks a tracer by itself."""
