"""Code that torchax cannot run as it is written."""
