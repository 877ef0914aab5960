"""`diff --model` uses the model's run as evidence."""

MODEL = """\
import functools

import torch
from torch import nn


class Net(nn.Module):
    def forward(self, x):
        peak = functools.reduce(torch.maximum, x.flatten())
        if peak > 2:
            x = x / peak
        if not torch.compiler.is_compiling():
            x = x * 2
        return x


def calls():
    return [(torch.tensor([1.0, 2.0]),), (torch.tensor([1.0, 5.0]),)]
"""


def test_the_run_shows_what_the_text_does_not(patched):
    arguments = ("net.py", "--target", "export", "--plain")
    assert "-        if not torch.compiler" not in patched({"net.py": MODEL}, *arguments).out
    result = patched({"net.py": MODEL}, *arguments, "--model", "net.py:Net")
    assert result.status == 0, result.err
    assert "-        if not torch.compiler.is_compiling():" in result.out and "+        x = x * 2" in result.out
