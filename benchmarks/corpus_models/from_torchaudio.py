import torch
from torch import nn, randint, randn
from torchaudio import models, transforms

from corpus_models import lengths

_ENCODER = {
    "extractor_mode": "layer_norm",
    "extractor_conv_layer_config": [(8, 4, 2), (8, 2, 2)],
    "extractor_conv_bias": False,
    "encoder_embed_dim": 8,
    "encoder_pos_conv_kernel": 4,
    "encoder_pos_conv_groups": 2,
    "encoder_num_layers": 1,
    "encoder_num_heads": 2,
    "encoder_ff_interm_features": 8,
    "encoder_layer_norm_first": False,
    "encoder_layer_drop": 0.0,
    "aux_num_out": 4,
} | {f"encoder_{name}dropout": 0.0 for name in ("", "projection_", "attention_", "ff_interm_")}


def _waves(batch, length):
    return (randn(batch, 16 * length),)


def _padded_waves(batch, length):
    return randn(batch, 16 * length), lengths(batch, 16 * length)


def _frames(batch, length):
    return randn(batch, length, 8), lengths(batch, length)


def wav2vec2():
    return models.wav2vec2_model(**_ENCODER), _padded_waves


def wavlm():
    return models.wavlm_model(**_ENCODER, encoder_num_buckets=8, encoder_max_distance=16), _waves


def conformer():
    return models.Conformer(8, 2, 8, 1, 3), _frames


def emformer():
    return models.Emformer(8, 2, 8, 1, segment_length=4, left_context_length=2), _frames


def conv_tasnet():
    sizes = {"enc_num_feats": 8, "msk_num_feats": 4, "msk_num_hidden_feats": 8, "msk_num_layers": 1}
    return models.ConvTasNet(**sizes, msk_num_stacks=1), lambda b, n: (randn(b, 1, 8 * n + n // 12),)


def tacotron2_encoder():
    sizes = {"encoder_embedding_dim": 8, "encoder_n_convolution": 1, "encoder_kernel_size": 3}
    return models.tacotron2._Encoder(**sizes), lambda b, n: (randn(b, 8, n), lengths(b, n).sort(descending=True)[0])


def resample():
    return transforms.Resample(4, 3), _waves


def speed():
    return transforms.Speed(10, 0.8), _padded_waves


def mfcc():
    return transforms.MFCC(n_mfcc=4, melkwargs={"n_fft": 32, "n_mels": 4}), _waves


def fade():
    return transforms.Fade(4, 8), _waves


def sliding_window_cmn():
    return transforms.SlidingWindowCmn(4, 2), lambda b, n: (randn(b, 6, 4),)


def time_masking():
    return transforms.TimeMasking(4), lambda b, n: (randn(b, 4, n),)


def add_noise():
    return transforms.AddNoise(), lambda b, n: (randn(b, n), randn(b, n), randn(b), lengths(b, n))


def mu_law():
    return nn.Sequential(transforms.MuLawDecoding(), transforms.Vol(2.0)), lambda b, n: (randint(256, (b, n)),)


def time_stretch():
    class Stretched(nn.Module):
        def __init__(self):
            super().__init__()
            self.stretch = transforms.TimeStretch(n_freq=5, fixed_rate=1.3)

        def forward(self, real, imaginary):
            return self.stretch(torch.complex(real, imaginary)).abs()

    return Stretched(), lambda b, n: (randn(b, 5, n), randn(b, 5, n))
