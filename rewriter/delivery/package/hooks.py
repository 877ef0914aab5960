"""transformers 5 installs the hooks behind `output_hidden_states` on first use, under a lock that dynamo cannot enter.

A vision-language model asks its tower for hidden states on every call, so its package installs them while loading.
"""

from __future__ import annotations

import torch

from rewriter.checker.calls import Call
from rewriter.models.cloning import clone

_FLAG = "_output_capturing_hooks_installed"
_SETUP = """from transformers.utils.output_capturing import maybe_install_capturing_hooks
maybe_install_capturing_hooks(self)"""


def hook_setups(model: torch.nn.Module, call: Call) -> dict[type, str]:
    """Return the statements that install those hooks, for each class that gets them during an ordinary call."""
    used = clone(model, share_weights=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        call.fresh().on(used)
    return {type(module): _SETUP for module in used.modules() if vars(module).get(_FLAG)}
