"""Hypothesis strategies for small `forward` programs that nest and combine the constructs which block tracers."""

import textwrap

from hypothesis import strategies as st

HEADER = """\
import contextlib

import torch
import torch.nn.functional as F
from torch import nn


def squash(t):
    if t.abs().max() > 2:
        return t.tanh()
    return t * 1.5


def passed_on(t):
    return t if t.sum() > 0.013 else t * 0.5


def require_small(t):
    if t.max() > 2.23:
        raise ValueError("too large")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
        self.drop = nn.Dropout(0.5)
        self._level = torch.zeros(())
        self.peak = torch.zeros(())
        self.steps = 0
        self.register_buffer("total", torch.zeros(4))

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level = value.detach() * 0.5

    def forward(self, x):
        a, b, n, flag, extra = x * 1, x.flip(0) * 0.5, 1, False, None
"""
RESULT = "return (a if extra is None else a + extra) * n, b + self.total + self.peak + self.steps + self.level"

names = st.sampled_from("ab")
# No sum or extreme of the inputs is near these, so rounding never picks the branch.
limits = st.sampled_from(["-1.37", "0.013", "0.71", "2.23"])


def spelled(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates), *parts)


comparisons = spelled(
    [
        "{0}.sum() > {1}",
        "{0}.max() < {1}",
        "({0} > {1}).any()",
        "({0} > {1}).all()",
        "{0}[0, 1] > {1}",
        "-2.11 < {0}.mean() < {1}",
        "{0}.min().item() > {1}",
        "flag",
        "n > 1",
        "x.dim() == 2",
    ],
    names,
    limits,
)
tests = st.recursive(
    comparisons, lambda inner: spelled(["not ({0})", "({0}) and ({1})", "({0}) or ({1})"], inner, inner), max_leaves=3
)
tensors = spelled(
    [
        "{0} + {1}",
        "{0} * 0.5",
        "{0}.sin() * {1}.cos()",
        "self.dense({0})",
        "squash({0})",
        "{0} / ({1}.relu().sum() + 0.5)",
        "{0}.clamp(-1, 1) + n",
        "{0}",
        "passed_on({0})",
        "{0}.ravel().view(3, 4)",
        "self.drop({0})",
        "{0} * 2 if self.training else {1}",
    ],
    names,
    names,
)
simple = st.one_of(
    spelled(["{0} = {1}"], names, tensors),
    spelled(["{0} = {1} if {3} else {2}"], names, tensors, tensors, tests),
    spelled(
        [
            "{0} = {0} * 1\n{0} += 0.25",
            "n += 1",
            "n = 2",
            "flag = {1}",
            "extra = {0} * 2",
            "self.peak = {0}.detach().max()",
            "self.steps += 1",
            "self.total.add_({0}.detach().mean(0))",
            "{0} = F.dropout({0}, 0.5, True)",
            "assert {0}.max() < 1e9, 'too large'",
            "if ({0} > 0.013).any():\n    {0} = {0} / ({0} > 0.013).sum()",
            "self.level = {0}.mean()",
            "{0} = {0} * 1\nrow = {0}.T[0]\nif {1}:\n    row += 1",
            "{0} = {0} * 1\nif {1}:\n    self.block({0})",
            "held = dict(own={0})\nif {1}:\n    {0} = held['own'] / held['own'].relu().sum().add(0.5)",
            "parts = [{0}]\nparts.append({0} * 2 if {1} else {0})\n{0} = sum(parts) / 3",
            "try:\n    require_small({0})\nexcept ValueError:\n    {0} = {0} * 0.1",
            "if (peak := {0}.max()) > 0.71:\n    {0} = {0} / peak",
        ],
        names,
        tests,
    ),
)


def indented(block):
    return textwrap.indent(block, "    ")


@st.composite
def blocks(draw, depth, in_loop=False):
    lines = [draw(statements(depth, in_loop)) for _ in range(draw(st.integers(1, 2)))]
    return "\n".join(lines)


@st.composite
def arms(draw, depth, in_loop):
    exits = ["", "", "", f"\n{RESULT}"] + ["\nbreak", "\ncontinue"] * in_loop
    return indented(draw(blocks(depth, in_loop)) + draw(st.sampled_from(exits)))


@st.composite
def statements(draw, depth, in_loop):
    kind = draw(st.sampled_from(["simple", "if", "if", "if", "for", "while", "with"])) if depth else "simple"
    if kind == "if":
        text = f"if {draw(tests)}:\n{draw(arms(depth - 1, in_loop))}"
        text += f"\nelif {draw(tests)}:\n{draw(arms(depth - 1, in_loop))}" if draw(st.integers(0, 3)) == 3 else ""
        return text + (f"\nelse:\n{draw(arms(depth - 1, in_loop))}" if draw(st.booleans()) else "")
    if kind == "for":
        text = f"for _ in range(2):\n{indented(draw(blocks(depth - 1, True)))}"
        return text + (f"\nelse:\n{indented(draw(blocks(0)))}" if draw(st.integers(0, 3)) == 3 else "")
    if kind == "while":
        counter, body = f"iterations_{depth}", indented(draw(blocks(depth - 1, True)))
        return f"{counter} = 0\nwhile {counter} < 2 and ({draw(tests)}):\n    {counter} += 1\n{body}"
    if kind == "with":
        return f"with contextlib.nullcontext():\n{indented(draw(blocks(depth - 1, in_loop)))}"
    return draw(simple)


programs = blocks(2).map(lambda body: HEADER + textwrap.indent(f"{body}\n{RESULT}\n", " " * 8))
