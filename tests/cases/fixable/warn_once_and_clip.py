"""A warning that formats values is given once, through a flag and a logger kept on the module, before a repair."""

import logging
import warnings

import torch
from torch import nn


class ClippedEmbedding(nn.Module):
    def __init__(self, size=10, width=8):
        super().__init__()
        self.log = logging.getLogger(type(self).__name__)
        self.table = nn.Embedding(size, width)
        self._warned = False

    def forward(self, ids):
        unknown = ids >= self.table.num_embeddings
        if unknown.any():
            if not self._warned:
                warnings.warn(f"{int(unknown.sum())} ids are unknown, up to {ids.max().item()}", stacklevel=2)
                self._warned = True
            ids = ids.masked_fill(unknown, 0)
        else:
            self.log.debug("largest id: %d", ids.max())
        return self.table(ids)


def build() -> torch.nn.Module:
    return ClippedEmbedding().eval()


def calls() -> list[tuple]:
    return [(torch.tensor([ids]),) for ids in ([1, 2, 3], [1, 12, 30], [11, 2, 9])]
