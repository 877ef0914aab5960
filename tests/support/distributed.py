"""Trains a tiny Llama on two gloo processes, stock and rewritten, and prints where the losses agree."""

import copy
import sys
import tempfile

import torch
import torch.distributed as dist
from support.models import dynamic_llama, token_ids
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rewriter


def losses(model, rank):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    for length in (5, 14, 11, 4):
        ids = token_ids(length, batch=4).chunk(2)[rank]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def work(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    original = dynamic_llama().train()
    for wrap in (DistributedDataParallel, fully_shard):
        wanted = losses(wrap(copy.deepcopy(original)), rank)
        before = wrap(rewriter.rewrite(copy.deepcopy(original)))
        after = rewriter.rewrite(wrap(copy.deepcopy(original)))
        assert rewriter.report(after).findings
        assert losses(before, rank) == losses(after, rank) == wanted
        if rank == 0:
            print(wrap.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(torch.multiprocessing.spawn(work, (scratch,), nprocs=2))
