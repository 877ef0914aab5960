"""Bodies of `forward(self, x, ids, mask, lengths)` that must trace with static shapes once they are rewritten."""

import torch

MODULE = """
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 12), nn.Linear(6, 4)

    def forward(self, rows):
        gate, value = self.up(rows).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value / value.norm(dim=-1, keepdim=True))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, states, mask):
        batch, length, width = states.shape
        q, k, v = self.qkv(states).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))).masked_fill(~mask[:, None, None, :], -1e9)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm, self.embed = nn.Linear(4, 4), nn.LayerNorm(4), nn.Embedding(16, 4)
        self.conv, self.gated, self.attention = nn.Conv1d(4, 4, 3, padding=1), Gated(), Attention()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
        self.named = nn.ModuleDict({f"expert_{i}": nn.Linear(4, 4) for i in range(4)})
        self.stacked = nn.Parameter(torch.randn(4, 4, 4))
        self.rates, self.codes, self.edges = [0.1, 0.2, 0.4, 0.8], {0: 3, 1: 5, 3: 1}, np.array([-1.0, 0.0, 0.5])

    def forward(self, x, ids, mask, lengths):
"""


def inputs():
    """Seeded calls. Each has a true and a false in `mask`, and differs in the experts that `ids` names."""
    calls = []
    for seed, (experts, share, longest) in enumerate([(4, 0.5, 5), (1, 0.0, 1), (3, 1.0, 3), (2, 0.3, 4)]):
        generator = torch.Generator().manual_seed(seed)
        mask = torch.rand(3, 5, generator=generator) < share
        mask[1, 1], mask[2, 3] = True, False
        ids = torch.randint(experts, (3, 5), generator=generator) + seed % 2
        lengths = torch.randint(1, longest + 1, (3,), generator=generator)
        calls.append((torch.randn(3, 5, 4, generator=generator), ids, mask, lengths))
    return calls


NUMBERS = {
    "arithmetic": """
        n = lengths.sum().item()
        return x * (n // 2 - n % 3 + 2**-n + abs(-n) / 7), ids * (n << 1) - (n & 3)
    """,
    "weak_types": """
        s = x.mean().item()
        return ids * s, x.sum() * s, s - x, ids.int() + int(s * 9), mask * s, x.half() * 2 > s
    """,
    "decimal_ties": "n = int(lengths[0] * 0) + 3\nreturn x * round(n / 20, 1), x * round(n * 0.125, 2)",
    "whole_quotients": "n = int(lengths[0] * 0) + 49\nreturn ids + int(n / 49), ids + math.ceil((n + 476) / 75)",
    "float64": "n = int(lengths[0] * 0) + 100\nreturn ids + int(n * 0.29), ids + math.ceil(n * 0.07)",
    "rounding": """
        v = float(x[0, 0, 0]) * 9
        return torch.tensor([round(v), math.floor(v), math.ceil(v), int(v)]), x * round(v, 1)
    """,
    "math": """
        n = mask.sum().item()
        return x * math.sqrt(n) * math.log(n + 1, 3) + math.exp(-n) + math.cos(n) * math.pow(n, 0.3)
    """,
    "exact_logarithms": """
        n = 2 ** int(lengths.max())
        return ids + math.ceil(math.log2(n)) + int(math.log10(10 ** int(lengths[0])))
    """,
    "as_argument": """
        s = x.std().item()
        return x.clamp(-s, 0.5), torch.where(mask, s, 0.0), x.masked_fill(x > 0, s), torch.full_like(x, s)
    """,
    "constructors": """
        n = int(lengths[0])
        return torch.tensor(n), torch.full((2,), n / 2), x.new_tensor([n, 1.5]), torch.linspace(0, n, 4)
    """,
    "max_min": """
        top = max(x.abs().mean(), 0.8)
        return x * top, ids * min(lengths[0], lengths[1], 3), x / max(1, mask.sum().item())
    """,
    "max_with_key": """
        best = max(range(3), key=lambda i: x[i].sum())
        return x[best], min([x[0], x[1] * 2], key=lambda t: t.norm())
    """,
    "any_all": """
        flag = any(row.sum() > 3 for row in mask) and not all(n > 1 for n in lengths.tolist())
        return x * flag
    """,
    "equal": "return x + 1 if torch.equal(ids[0], ids[1]) or torch.allclose(x, x * 2) else x",
    "size_against_number": "n = int(lengths.max())\nreturn x * (2 if x.shape[1] == n else 3)",
    "isinstance": "n = lengths[0].item()\nreturn x * (n if isinstance(n, int) else -1)",
    "roll_and_triangle": """
        n = int(lengths[0])
        return x.roll(n, 1), torch.triu(x, diagonal=n - 2), torch.roll(x, shifts=-n, dims=2)
    """,
    "list_methods": """
        row = ids[0].tolist() + [0]
        return x * row.index(0) + row.count(1) + sum(row) + max(row) + (2 in row)
    """,
    "sorted": """
        low, middle, high = sorted(lengths.tolist())
        return x * low + middle - high + len(set(ids[0].tolist()))
    """,
    "sorted_with_key": "order = sorted(range(3), key=lambda i: -x[i].sum().item())\nreturn x[order], x[order[0]]",
    "list_equality": "return x * 2 if lengths.tolist() == [1, 1, 1] else x",
    "tables": "k = ids[0, 0].item()\nreturn x * self.rates[k] + self.codes.get(k, 7), x * self.rates[ids[1, 1] - 3]",
    "module_choice": "return self.experts[int(ids[0, 0])](x) + self.named[f'expert_{ids[0, 1].item()}'](x)",
    "first_match": "return x * next((i for i, v in enumerate(ids[0].tolist()) if v == 2), -1)",
}

SLICES = {
    "masked_mean": "return torch.stack([x[i, :n].mean(0) for i, n in enumerate(lengths.tolist())])",
    "tensor_bounds": """
        return torch.stack([row[:n].amax(0) + row[-n:].std(0, unbiased=False) for row, n in zip(x, lengths)])
    """,
    "window": "start = int(lengths[0]) // 2\nreturn self.conv(x[:, start : start + 3].transpose(1, 2)).flatten(1)",
    "tensor_window": "start = lengths[0] // 2\nreturn x[:, start : start + 2], x.narrow(1, start, 3)",
    "positions": """
        past = lengths[0].item()
        return x + self.embed(torch.arange(past, past + x.shape[1], device=x.device))
    """,
    "last_token": "return torch.stack([x[i, n - 1] for i, n in enumerate(lengths.tolist())])",
    "assignment": """
        out = x.clone()
        n = int(lengths[0])
        out[:, n:] = 0
        out[0, :n] = x[1, 5 - n :]
        out[1, : n - 1 : 2] *= 3
        return out
    """,
    "write_through": "out = x.clone()\nout[:, : int(lengths[1])].mul_(2)\nreturn out",
    "trimmed_attention": """
        longest = int(lengths.max())
        keep = torch.arange(longest, device=x.device)[None] < lengths[:, None]
        states = x[:, :longest] + self.embed(torch.arange(longest, device=x.device))
        states = self.norm(states + self.attention(states, keep))
        return (states * keep.unsqueeze(-1)).sum(1) / lengths[:, None], states.mean(1), states[:, -1]
    """,
    "trimmed_sdpa": """
        h = x[:, : lengths.max()]
        return F.scaled_dot_product_attention(h, h, h, is_causal=True).sum(1), F.scaled_dot_product_attention(x, h, h)
    """,
    "trim_and_pad_back": """
        n = lengths.max().item()
        h = self.conv(x[:, :n].transpose(1, 2))
        return F.pad(h, (0, x.shape[1] - n), value=0.5)
    """,
    "splice": "n = int(lengths[0]) - 1\nreturn torch.cat([x[:, :n], x[:, :1] * 9, x[:, n + 1 :]], dim=1) + x",
    "topk": """
        k = max(1, int(mask.sum() * 0.3))
        top = x.flatten().topk(k)
        return top.values.mean(), top.indices.sum(), x.flatten().kthvalue(k).values
    """,
    "einsum": """
        h = x[:, : int(lengths[2])]
        return torch.einsum("bij,bjd->bid", torch.einsum("bid,bjd->bij", x, h).softmax(-1), h)
    """,
    "flip_and_scan": """
        h = x[:, : int(lengths[0])]
        return h.flip(1).cumsum(1)[:, 0], h.logsumexp(1), h.prod(1), h.max(1).indices, h.flatten(1).sum(1)
    """,
}

SELECTIONS = {
    "statistics": """
        v = x[mask]
        return v.mean(0), v.sum(), v.min(), v.var(), v.median(), v.norm(), x * v.numel() / len(v)
    """,
    "through_layers": """
        out = x.clone()
        out[mask] = self.gated(self.norm(x[mask]))
        out[~mask] += self.embed(ids[~mask])
        return out
    """,
    "partial_functions": "out = torch.zeros_like(x)\nout[x > 0] = x[x > 0].log() / x[x > 0].sqrt()\nreturn out",
    "nothing_selected": "out = x.clone()\nout[ids > 9] = self.gated(x[ids > 9])\nreturn out, x[ids > 9].sum()",
    "losses": "return F.cross_entropy(x[mask], ids[mask]), F.mse_loss(x[mask], self.dense(x)[mask])",
    "masked_select": """
        v = torch.masked_select(x, mask.unsqueeze(-1))
        return v.softmax(0).max(), v.view(-1, 4)[-1], v.sort().values[1]
    """,
    "nonzero": """
        where = mask.nonzero()
        return x[where[:, 0], where[:, 1]].sum(0), where[0], where[-1, 1], x * where.size(0)
    """,
    "where": """
        rows, columns = torch.where(mask)
        out = x.new_zeros(3, 4).index_add(0, rows, x[rows, columns])
        return out
    """,
    "fixed_count": """
        last = torch.arange(5, device=x.device) == lengths[:, None] - 1
        return x[last].view(3, -1, 4)[:, -1], x[last].reshape(3, 4)
    """,
    "column_mask": "out = x.clone()\nout[:, mask[1]] = x[:, mask[1]].flip(1)\nreturn out",
    "unique": """
        u, inverse, n = ids.unique(return_inverse=True, return_counts=True)
        return u[inverse], n[inverse], x * u.numel(), n.float().mean()
    """,
    "consecutive": "runs, n = torch.unique_consecutive(ids[0], return_counts=True)\nreturn runs.sum(), n.max()",
    "bincount": """
        return (
            torch.bincount(ids[mask], minlength=5),
            torch.bincount(ids[0], x[0, :, 0].detach(), 4)[ids[0]],
            torch.bincount(ids[0])[:1],
        )
    """,
    "repeat_interleave": """
        sizes = torch.stack([lengths[0], 5 - lengths[0], lengths[0] * 0])
        return x + x[:, 0].repeat_interleave(sizes, dim=0)
    """,
    "split": "n = int(lengths[0]) - 1\nhead, tail = x.split([n, 5 - n], dim=1)\nreturn head.sum(1) + tail.mean(1)",
    "scatters": """
        out = x.new_zeros(5).scatter_add(0, ids[mask], x[mask][:, 0])
        return out, x.masked_scatter(mask[..., None], x[mask] * 2)
    """,
    "count_check": """
        if x[mask].numel() != mask.sum() * 4:
            raise ValueError("mismatch")
        return x * x[~mask].shape[0]
    """,
    "emptiness": "hits = (ids == 2).nonzero(as_tuple=True)[1]\nif len(hits) > 0:\n    x = x * x[0, hits[0]]\nreturn x",
    "pairs": "v = x[mask]\nreturn (F.normalize(v, dim=-1) @ v.T).softmax(-1).sum(0).max()",
}

ARRAYS = {
    "promotion": """
        a = ids.numpy()
        return (
            torch.from_numpy(a / 3),
            torch.tensor(a * 2 + 1),
            torch.from_numpy(x.detach().numpy() * 0.5 + a[..., None]),
        )
    """,
    "statistics": """
        a = x.detach().cpu().numpy()
        return (
            (x - float(a.mean())) / float(np.std(a)),
            torch.as_tensor(np.median(a, axis=1)),
            x * np.percentile(a, 80).item(),
        )
    """,
    "tables": """
        a = x.detach().numpy()
        return torch.from_numpy(np.digitize(a, self.edges)), torch.from_numpy(
            self.edges[np.searchsorted(self.edges, a) % 3]
        )
    """,
    "ordering": """
        order = np.argsort(x.detach().numpy()[0, :, 0])[::-1].copy()
        return x[:, torch.from_numpy(order)], x[:, int(np.argmax(order))]
    """,
    "masks": """
        a = ids.numpy().astype(np.float32)
        a[a > 1] = -1
        a[0] += 2
        return torch.from_numpy(np.cumsum(a, axis=1)), x * float(a[~mask.numpy()].sum())
    """,
    "functions": """
        a = np.asarray(lengths)
        b = np.concatenate([[0], np.diff(a)])
        return torch.tensor(np.log1p(np.abs(b)).clip(0.1, 1), dtype=x.dtype), torch.tensor(
            np.interp(a, [1, 2, 4], [0.0, 1.0, 0.5])
        )
    """,
}

LOOPS = {
    "nonzero_experts": """
        out, hot = torch.zeros_like(x), F.one_hot(ids, 5)
        for expert in hot.sum((0, 1)).nonzero():
            expert = expert[0]
            if expert == 4:
                continue
            rows, columns = torch.where(hot[..., expert])
            out[rows, columns] = F.linear(x[rows, columns], self.stacked[expert])
        return out
    """,
    "unique_experts": """
        out = x.clone()
        for e in ids.unique().tolist():
            out[ids == e] = self.experts[e](x[ids == e])
        return out
    """,
    "named_experts": """
        out = x.clone()
        for e in torch.nonzero(torch.bincount(ids.flatten(), minlength=4), as_tuple=True)[0].tolist():
            out[ids == e] = getattr(self.named, "expert_{}".format(e))(x[ids == e])
        return out
    """,
    "split_experts": """
        order = ids.flatten().argsort(stable=True)
        sizes = ids.flatten().bincount(minlength=4).tolist()
        pieces = [expert(rows) for expert, rows in zip(self.experts, x.flatten(0, 1)[order].split(sizes))]
        out = torch.empty_like(x).flatten(0, 1)
        out[order] = torch.cat(pieces)
        return out
    """,
    "segments": """
        out = x[0].clone()
        for s in ids[0].unique():
            out[ids[0] == s] = x[0][ids[0] == s].mean(0)
        return out
    """,
    "positions": """
        total, n = x[0, 0], 0
        for i in mask[1].nonzero().flatten().tolist():
            total = total * 0.5 + x[1, i]
            n += 1
        return total / n
    """,
    "appends": """
        kept = []
        for rank, i in enumerate(torch.where(mask[1])[0]):
            kept.append(x[0, i] * rank)
        return torch.stack(kept).mean(0), x * len(kept)
    """,
    "empty_list": """
        kept = [row for row in x if row.sum() > 1]
        return torch.stack(kept).sum(0) if kept else x[0]
    """,
    "range_of_layers": "for i in range(int(lengths[0]) - 1):\n    x = self.experts[i](x)\nreturn x",
    "slice_of_layers": "for layer in self.experts[: lengths[0].item()]:\n    x = layer(x)\nreturn x",
    "range_of_steps": """
        h = x[:, 0]
        for t in range(1, lengths.max()):
            h = torch.tanh(self.dense(h) + x[:, t])
        return h
    """,
    "comprehension": """
        return torch.stack([x[0][ids[0] == s].mean(0) for s in ids[0].unique()]).sum(0), x * sum(
            n for n in lengths.tolist() if n > 1
        )
    """,
}

GROUPS = {"numbers": NUMBERS, "slices": SLICES, "selections": SELECTIONS, "arrays": ARRAYS, "loops": LOOPS}
PROGRAMS = {f"{group}-{name}": body for group, bodies in GROUPS.items() for name, body in bodies.items()}

REJECTED = {
    "missing_value": "return x * ids[0].tolist().index(9)",
    "list_index": "return x * self.rates[int(lengths[0]) + 3]",
    "missing_key": "return x * self.codes[int(lengths[0]) + 5]",
    "beyond_selection": "return x[mask][14]",
    "empty_maximum": "return x[ids > 9].max()",
    "division": "return x * (1 / int(lengths[0] * 0))",
    "domain": "return x * math.log(-lengths[0].item())",
    "mismatch": "return x[ids >= 0] + x[:2][ids[:2] >= 0]",
    "split_sizes": "return torch.split(x, [int(lengths[0]), 5], dim=1)[0].sum()",
}
