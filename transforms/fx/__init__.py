"""Rules for torch.fx alone. `fx-question` comes late, and gets what the others could not keep open."""
