"""Programs with unbacked sizes, compared with their originals under jax. Tests run them through `jax_process`."""

import tempfile
import textwrap
from pathlib import Path

import torch
from support import value_runs

from rewriter import RefusedError
from rewriter.runtime import Untraceable

# Each pair of sizes has the product 12, and only the data says so.
START = """
import itertools
h = int(lengths[0] + lengths[0] // 5)
w = 12 // h
flat, rows = x.flatten()[:12], x.reshape(15, 4)[:12]
"""
EQUAL = {
    "grids": """
        i, j = torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")
        k, _ = torch.meshgrid(torch.arange(1, 2 * h, 2), torch.arange(w), indexing="xy")
        both = torch.stack([i, j], dim=-1).reshape(w, h, 2).transpose(0, 1).reshape(-1, 2)
        return rows[:, :2] * both, flat + k.flatten(), flat * torch.outer(torch.arange(h), torch.arange(w)).view(-1)
    """,
    "repeats": """
        tiles, runs = torch.arange(h).repeat(w), torch.arange(w).repeat_interleave(h)
        counts = torch.stack([lengths[0], lengths[0] * 0, 12 - lengths[0]])
        spread = torch.repeat_interleave(x[:, 0], counts, dim=0)
        return flat * tiles + runs, rows + spread, rows * (spread * runs[:, None]).sum(1, keepdim=False)[:, None]
    """,
    "slices": """
        places = torch.arange(h * w + 3) ** 2
        joined = torch.cat([torch.full((h,), 0.5), places[h:12].float()])
        padded = F.pad(places[:-5], (1, 1), value=7)
        return flat + places[3:], flat * joined, flat + padded, flat[:6] + places[1:-2:2], places[-2], places[w]
    """,
    "descent": """
        return flat * torch.arange(h + 34, h - 1, -3)
    """,
    "lookups": """
        places = torch.arange(h * w) * h % 16
        table = x.flatten()
        return rows + self.embed(places), flat + table[-places], rows * rows.index_select(0, places % 12)
    """,
    "sums": """
        long = (torch.arange(h * 700) - 1500).abs() % 1100
        below = (ids.flatten() * 90 >= long[:, None]).sum(0)
        return long.sum(), long.max(), (long + h).min(), flat + long.cumsum(0)[-12:], below
    """,
    "writes": """
        pair = torch.stack([torch.arange(h * w), torch.arange(w * h) * 2])
        pair[0] += h
        pair[1, h] = -4
        alias = pair
        pair *= 3
        return rows[:, :2] + alias.T
    """,
    "static_source": """
        turned = rows.view(h, w, 4).transpose(0, 1).reshape(-1, 4)
        return rows + turned, flat + x[0, 0, :1].expand(h, w).flatten()
    """,
    "choice": """
        places = torch.arange(h).repeat(w) if x.sum() > 0 else torch.arange(h * w) * 2
        return flat * places
    """,
    "pieces": """
        sizes = torch.repeat_interleave(torch.stack([lengths[0] * 0 + w]), torch.stack([lengths[0] * 0 + h]))
        parts = [torch.split(part, sizes.tolist()) for part in (rows, rows.cos())]
        return torch.cat([(a @ b.T).softmax(-1) @ b for a, b in zip(*parts)])
    """,
    "runs": """
        scales, pieces, start = iter(x.flatten()), [], 0
        for kind, run in itertools.groupby(enumerate(mask.flatten().tolist()), lambda pair: pair[1]):
            run = list(run)
            count = run[-1][0] + 1 - run[0][0]
            if kind:
                pieces.append(torch.arange(count) * next(scales) + start)
            else:
                pieces.append(torch.ones(count) * start)
            start += count * 2
        return torch.cat(pieces) + ids.flatten()
    """,
    "rejoined": """
        self.parts = torch.split(rows, [h, 12 - h])
        return torch.cat(self.__dict__["parts"]) * 2
    """,
}
REFUSED = {
    "returned": "return torch.arange(h)",
    "changed_view": "places = torch.arange(h * w)\ngrid = places.view(h, w)\ngrid += 1\nreturn flat + places",
    "changed_base": "own = flat * 2\ngrid = own.view(h, w)\nown += 1\nreturn flat + grid.T.flatten()",
    "written_base": "own = flat * 2\ngrid = own.view(h, w)\ngrid += 1\nreturn own",
    "used_piece": 'self.parts = torch.split(rows, [h, 12 - h])\nreturn self.__dict__["parts"][0].sum()',
}


def run(name, body, folder):
    original = value_runs.build(name, START + textwrap.dedent(body).strip(), Path(folder))
    model = value_runs.rewritten(original)
    value_runs.assert_same(original, model)
    value_runs.assert_same(original, value_runs.traced("jax", model), check_dtype=False)


@torch.no_grad()
def outcome(name):
    """Return "equal", or the type and the message of the refusal."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(name, (EQUAL | REFUSED)[name], folder)
        except (RefusedError, Untraceable) as error:
            return f"{type(error).__name__}: {error}"
    return "equal"
