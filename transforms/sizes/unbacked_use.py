from __future__ import annotations

from rewriter.engine.rule import Example, Outcomes, Refusal, Stage, rule
from rewriter.engine.subject import Subject
from rewriter.tracers import TORCH_COMPILERS
from rewriter.transforms.sizes.obstacles import obstacles_in

_HEADS = "self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))"


@rule(
    Stage.REPORT,
    TORCH_COMPILERS,
    attempt="plain",
    instead_of=("unhandled",),
    refuses=[
        Example("return self.heads[x[0].argmax()](x)", _HEADS),
        Example("for _ in range((x > 0).sum().item()):\n    x = x.sin()\nreturn x"),
        Example("return torch.stack([row.sum() for row in x[x[:, 0] > 0]])"),
        Example("return x * (x[0] > 0).tolist().index(True)"),
        Example("return torch.from_numpy(np.sort(x.detach().numpy()))"),
        Example("return x[x > 0].logsumexp(0)"),
        Example("return (x > 0).nonzero().squeeze()"),
        Example("return self.norm(x[x[:, 0] > 0])", "self.norm = nn.BatchNorm1d(4)"),
    ],
    leaves=[
        Example("return x * x.max().item() + x[x > 0].mean()"),
        Example("rows = x[:, 0] > 0\ny = x.clone()\ny[rows] = self.heads[0](x[rows])\nreturn y", _HEADS),
        Example("first = (x[:, 0] > 0).sum().item()\nreturn torch.cat(torch.split(x, [first, 3 - first])[::-1])"),
    ],
)
def unbacked_use(subject: Subject) -> Outcomes:
    """Report the uses of unbacked numbers and sizes that export and `fullgraph=True` cannot trace.

    They trace `.item()`, `.tolist()`, `nonzero`, `x[mask]` and most operations on what those give, which therefore get
    no edit. They stop where Python needs the value itself: `range`, a loop over the rows, an index into a list, NumPy.
    An operation that is not known to work on an unbacked size is reported too.
    """
    if not subject.is_torch_only:
        return
    for obstacle in obstacles_in(subject):
        yield Refusal(obstacle.at, obstacle.reason, obstacle.advice, obstacle.blocks)
