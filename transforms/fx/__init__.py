"""Rules for torch.fx alone. They run by name, so `fx-question` gets only what the others could not keep open."""
