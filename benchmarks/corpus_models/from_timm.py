import timm
from timm import layers
from torch import nn, randn

_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 4, "num_classes": 4}


def _images(batch, length):
    return (randn(batch, 3, 4 * length, 4 * length),)


def _one_size(side):
    return lambda batch, _: (randn(batch, 3, side, side),)


def vit_any_size():
    return timm.create_model("vit_tiny_patch16_224", img_size=32, dynamic_img_size=True, **_VIT), _images


def vit_padded():
    options = {"img_size": 32, "dynamic_img_size": True, "dynamic_img_pad": True}
    model = timm.create_model("vit_tiny_patch16_224", **options, **_VIT)
    return model, lambda b, n: (randn(b, 3, 4 * n + n // 12, 4 * n),)


def eva_any_size():
    return timm.create_model("eva02_tiny_patch14_224", img_size=32, dynamic_img_size=True, **_VIT), _images


def levit():
    sizes = {"embed_dim": (16, 16, 16), "key_dim": 4, "num_heads": (2, 2, 2), "depth": (1, 1, 1)}
    return timm.create_model("levit_128s", img_size=64, num_classes=4, **sizes), _one_size(64)


def tiny_vit():
    sizes = {"embed_dims": [8] * 4, "depths": [1] * 4, "num_heads": [1] * 4, "window_sizes": [2] * 4}
    return timm.create_model("tiny_vit_5m_224", num_classes=4, **sizes), lambda b, n: _images(b, 2 * n)


def swin_any_size():
    sizes = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4, "img_size": 32}
    return timm.create_model("swin_tiny_patch4_window7_224", strict_img_size=False, **sizes), _images


def same_padding():
    model = nn.Sequential(layers.Conv2dSame(3, 4, 3, stride=2), layers.create_pool2d("max", 3, 2, padding="same"))
    return model, lambda b, n: (randn(b, 3, n + n // 12, n),)


def naflex_vit():
    return timm.create_model("naflexvit_base_patch16_gap", pos_embed_grid_size=(4, 4), **_VIT), _images


def patch_dropout_training():
    return layers.PatchDropout(0.5), lambda b, n: (randn(b, n, 4),)
