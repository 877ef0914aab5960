"""An image is padded on two axes under one test, and cropped under another."""

import torch
import torch.nn.functional as F
from torch import nn

DYNAMIC_SHAPES = True


def to_multiple(image, size):
    height, width = image.shape[-2:]
    if height % size == 0 and width % size == 0:
        return image
    return F.pad(image, (0, -width % size, 0, -height % size), value=0.5)


class PatchMixer(nn.Module):
    def __init__(self, patch=4):
        super().__init__()
        self.patch = patch
        self.embed = nn.Conv2d(3, 6, patch, patch)
        self.expand = nn.ConvTranspose2d(6, 3, patch, patch)

    def forward(self, image):
        _, _, height, width = image.shape
        restored = self.expand(self.embed(to_multiple(image, self.patch)).tanh())
        if height % self.patch or width % self.patch:
            restored = restored[..., :height, :width].contiguous()
        return image + restored


def build() -> torch.nn.Module:
    return PatchMixer().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    sizes = [(8, 12), (9, 12), (8, 7), (13, 10)]
    return [(torch.randn(2, 3, *size, generator=generator),) for size in sizes]
