"""Which calls to make, in which order, and in which state of the model."""
