"""Greedy decoding writes each step into a tensor at a Python counter, until all rows have ended or it is full."""

import torch
from torch import nn


class GreedyDecoder(nn.Module):
    def __init__(self, vocab=6, width=8, limit=4):
        super().__init__()
        self.limit = limit
        self.embed = nn.Embedding(vocab, width)

    def forward(self, token):
        states = torch.zeros(token.size(0), self.limit, self.embed.embedding_dim)
        done = token == 0
        t = 0
        while not done.all() and t < self.limit:
            states[:, t] = self.embed(token)
            token = (token - 1).clamp(min=0)
            done |= token.eq(0)
            t += 1
        return states, done


def build() -> torch.nn.Module:
    return GreedyDecoder().eval()


def calls() -> list[tuple]:
    return [(torch.tensor(t),) for t in ([2, 1], [0, 0], [5, 1])]
