"""Tiny models of the transformers library, with its own initialisation."""

import copy
import functools
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from .data import EOS, PAD, VOCAB, Stream

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = SHAPE | {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
DECODER |= {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS}
TOP_K = 2


def decoder(family: str = "llama", **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(family, **DECODER | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def mixtral(experts: int = 8) -> Any:
    routing = {"num_local_experts": experts, "num_experts_per_tok": TOP_K, "output_router_logits": True}
    return decoder("mixtral", intermediate_size=32, num_hidden_layers=2, router_aux_loss_coef=0.0, **routing)


def imbalance(logits: Tensor) -> Tensor:
    """The Switch Transformer's balancing loss, for one layer."""
    experts = logits.shape[-1]
    load = torch.bincount(logits.topk(TOP_K).indices.flatten(), minlength=experts)
    return experts * (load / load.sum() * logits.softmax(-1).mean(0)).sum()


def bert(head: Any, **options: Any) -> Any:
    return head(transformers.BertConfig(**SHAPE, vocab_size=VOCAB, max_position_embeddings=64, **options))


def pretrained(seed: int) -> Any:
    """A Llama that has had 200 steps on the text, to fine-tune."""
    model = copy.deepcopy(_pretrain(seed))
    torch.manual_seed(seed)
    return model


@functools.cache
def _pretrain(seed: int) -> Any:
    torch.manual_seed(seed)
    model, stream = decoder(), Stream(seed + 1000)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 20, 200)
    for _ in range(200):
        model(**stream.text()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def lora_config(**options: Any) -> Any:
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]} | options)


def with_lora(model: Any, **options: Any) -> Any:
    return peft.get_peft_model(model, lora_config(task_type="CAUSAL_LM", **options))
