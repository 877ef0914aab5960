import vector_quantize_pytorch as vq
from torch import randn

from corpus_models import lengths, padding_mask

_CODES = {"dim": 4, "codebook_size": 8}


def _frames(batch, length):
    return (randn(batch, length, 4),)


def _masked_frames(batch, length):
    return {"x": randn(batch, length, 4), "mask": padding_mask(batch, length)}


def plain():
    return vq.VectorQuantize(**_CODES), _frames


def with_lengths():
    return vq.VectorQuantize(**_CODES), lambda b, n: {"x": randn(b, n, 4), "lens": lengths(b, n)}


def cosine_heads():
    return vq.VectorQuantize(**_CODES, heads=2, use_cosine_sim=True), _frames


def moving_average_training():
    return vq.VectorQuantize(**_CODES), _frames


def masked_training():
    return vq.VectorQuantize(**_CODES), _masked_frames


def residual():
    return vq.ResidualVQ(**_CODES, num_quantizers=2), _frames


def random_projection():
    return vq.RandomProjectionQuantizer(**_CODES, codebook_dim=4, num_codebooks=2), _frames


def finite_scalar():
    return vq.FSQ([3, 3, 5, 5]), _frames


def lookup_free_training():
    return vq.LFQ(dim=4, codebook_size=16), _masked_frames


def sim_vq():
    return vq.SimVQ(**_CODES), _frames
