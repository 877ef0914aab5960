"""Helpers on plain tensors. They import nothing from the other folders of the runtime."""
