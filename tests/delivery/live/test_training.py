"""A rewritten model trains to the original's losses under transformers' `Trainer`, DDP and FSDP2."""

import copy

import pytest
import torch
import transformers
from support.commands import run_module
from support.models import dynamic_llama, token_ids

import rewriter

pytestmark = pytest.mark.training


def losses(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        **options,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(12, batch=6)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_with_compilation_and_checkpointing(tmp_path):
    original = dynamic_llama()
    rewritten = rewriter.rewrite(copy.deepcopy(original))
    wanted = losses(original, tmp_path)
    torch._dynamo.reset()
    assert len(wanted) == 3 and losses(rewritten, tmp_path, torch_compile=True) == pytest.approx(wanted, abs=1e-3)


def test_ddp_and_fsdp2_before_and_after_the_rewrite():
    assert run_module("distributed").split() == ["DistributedDataParallel", "fully_shard"]
