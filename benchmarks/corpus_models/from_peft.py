import peft
import transformers
from torch import randint

from corpus_models import padding_mask

_PROJECTIONS = {"target_modules": ["q_proj", "v_proj"]}


def _adapted(config, **more):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))

    def inputs(batch, length):
        call = {"input_ids": randint(8, (batch, length)), "attention_mask": padding_mask(batch, length).long()}
        return call | {name: make(batch) for name, make in more.items()}

    return peft.get_peft_model(base, config), inputs


def lora():
    return _adapted(peft.LoraConfig(**_PROJECTIONS, init_lora_weights=False))


def dora():
    return _adapted(peft.LoraConfig(**_PROJECTIONS, init_lora_weights=False, use_dora=True))


def activated_lora():
    options = {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}
    return _adapted(peft.LoraConfig(**_PROJECTIONS, init_lora_weights=False, **options))


def trainable_tokens():
    return _adapted(peft.TrainableTokensConfig(token_indices=[1, 2], init_weights=False))


def prompt_tuning():
    return _adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def oft():
    return _adapted(peft.OFTConfig(**_PROJECTIONS, oft_block_size=4, init_weights=False))


def poly():
    config = peft.PolyConfig(**_PROJECTIONS, n_tasks=3, task_type="CAUSAL_LM", init_weights=False)
    return _adapted(config, task_ids=lambda batch: randint(3, (batch,)))


def vblora():
    return _adapted(peft.VBLoRAConfig(**_PROJECTIONS, vector_length=4, num_vectors=8))
