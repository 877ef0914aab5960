"""Two rotary embeddings that switch at a limit, and the ways in which a rewrite of them goes wrong."""

import torch
import transformers
from torch import nn

LIMIT = 8
BASE = 1 / 100 ** (torch.arange(4) / 4)


def llama(rotary=None, **fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, max_position_embeddings=LIMIT, **fields)
    model = transformers.LlamaForCausalLM(config).eval()
    if rotary is not None:
        model.model.rotary_emb = rotary()
        model.model.register_forward_pre_hook(_tell_past_length, with_kwargs=True)
    return model


def _tell_past_length(model, args, kwargs):
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    model.rotary_emb.past = 0 if cache is None else cache.get_seq_length()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", BASE.clone(), persistent=False)
        self.short = self.inv_freq

    def forward(self, x, position_ids):
        angles = position_ids[..., None].float() * self.frequencies(position_ids).float()
        angles = torch.cat([angles, angles], dim=-1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Long(Rotary):
    def frequencies(self, positions):
        if self.length(positions) > LIMIT:
            return BASE / 3
        return self.short

    def length(self, positions):
        return positions.max() + 1


class LongByWhere(Long):
    """Right."""

    def frequencies(self, positions):
        return torch.where(self.length(positions) > LIMIT, BASE / 3, self.short)


class TablesAsBuffers(Long):
    def __init__(self):
        super().__init__()
        self.register_buffer("long", BASE / 3, persistent=False)

    def frequencies(self, positions):
        return self.long if self.length(positions) > LIMIT else self.inv_freq


class WhereOverBuffers(TablesAsBuffers):
    def frequencies(self, positions):
        return torch.where(self.length(positions) > LIMIT, self.long, self.inv_freq)


class CopyIntoAlias(LongByWhere):
    def frequencies(self, positions):
        return self.inv_freq.copy_(super().frequencies(positions))


class LengthFromShape(Long):
    def length(self, positions):
        return positions.shape[-1]


class PastPlusShape(Long):
    def length(self, positions):
        return self.past + positions.shape[-1]


class OffByOne(Long):
    def length(self, positions):
        return positions.max()


class FirstRowOnly(Long):
    def length(self, positions):
        return positions[0].max() + 1


class LastColumnOnly(Long):
    def length(self, positions):
        return positions[:, -1].max() + 1


class WrongOnlyWhenDecoding(Long):
    def length(self, positions):
        return positions.shape[-1] if self.past else positions.max() + 1


class WrongOnlyWhenPacked(Long):
    def length(self, positions):
        restarts = (positions[:, 1:] == 0).any() and (positions[:, 1:2] == 1).all()
        return positions.shape[-1] if restarts else positions.max() + 1


class WrongOnlyWhenLeftPadded(Long):
    def length(self, positions):
        return positions.shape[-1] if positions.shape[-1] > 1 and not positions[:, :2].any() else positions.max() + 1


def stretched(length):
    return BASE / (length / LIMIT) ** (torch.arange(4) / 3)


class Dynamic(Rotary):
    seen = LIMIT

    def frequencies(self, positions):
        length = positions.max() + 1
        if length > self.seen:
            self.inv_freq, self.seen = stretched(length), length
        if length < LIMIT and self.seen > LIMIT:
            self.inv_freq, self.seen = self.short, LIMIT
        return self.inv_freq


class Stateless(Rotary):
    def frequencies(self, positions):
        length = positions.max() + 1
        return stretched(length) if length > LIMIT else self.inv_freq


class NeverResets(Dynamic):
    def frequencies(self, positions):
        if positions.max() + 1 > self.seen:
            return super().frequencies(positions)
        return self.inv_freq


class ResetsAtTheLimit(Dynamic):
    def frequencies(self, positions):
        if positions.max() + 1 == LIMIT and self.seen > LIMIT:
            self.inv_freq, self.seen = self.short, LIMIT
        return super().frequencies(positions)


class CopyIntoBothBuffers(Rotary):
    """Rounds the stretched table in bfloat16."""

    def __init__(self):
        super().__init__()
        self.short = BASE.clone()
        self.register_buffer("seen", torch.tensor(LIMIT), persistent=False)

    def frequencies(self, positions):
        length = positions.max() + 1
        seen = torch.where(length < LIMIT, LIMIT, torch.maximum(length, self.seen))
        self.seen.copy_(seen)
        return self.inv_freq.copy_(torch.where(seen > LIMIT, stretched(seen), self.short))


class LengthInAnAttribute(Rotary):
    """Right in eager mode. Export freezes the attribute."""

    def __init__(self):
        super().__init__()
        self.seen = torch.tensor(LIMIT)

    def frequencies(self, positions):
        length = positions.max() + 1
        self.seen = torch.where(length < LIMIT, LIMIT, torch.maximum(length, self.seen))
        return torch.where(self.seen > LIMIT, stretched(self.seen), self.short)


class RebindsBuffers(LengthInAnAttribute):
    """Right in eager mode and in non-strict export. Strict export loses the update."""

    def __init__(self):
        Rotary.__init__(self)
        self.register_buffer("seen", torch.tensor(LIMIT), persistent=False)
