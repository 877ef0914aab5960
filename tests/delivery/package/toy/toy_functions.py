# Copyright 2026 The Toy authors. Under the Toy licence.
import functools

try:
    from math import tau
except ImportError:
    tau = 6.28

stock = 0.25
_offset = None


def clip(x):
    if x.abs().max() > 1:
        x = x / 2
    return x


def shift(x):
    global _offset
    if _offset is None:
        _offset = 0.5
    if x.sum() > 0:
        x = x - _offset * stock / tau
    return x


SQUASHES = {"clip": clip, "none": lambda x: x}


def centred(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        if x.mean() > 0:
            x = x - x.mean()
        return forward(self, x)

    return wrapper


def by_another_name(forward):
    return centred(forward)


def doubled(forward):
    def wrapper(self, x):
        return 2 * forward(self, x)

    return wrapper


class Limiter:
    def __call__(self, x):
        if x[0, 0, 1] > 0:
            x = x * 0.9
        return x

    def limit(self, x):
        if x.min() < -1:
            x = x + 1
        return x

    @staticmethod
    def flip(x):
        if x[0, 0, 0] > 0:
            x = -x
        return x
