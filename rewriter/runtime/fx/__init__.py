"""Helpers for torch.fx, whose proxies know nothing of the tensors that they stand for."""
