"""`rewriter scan`: lists the blockers that a forward pass can reach, from text alone."""
