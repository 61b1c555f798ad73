"""The model of bench_decoding.py. Each token takes 32 all-reduces of 8 KiB."""

import functools

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

CONFIG = LlamaConfig(
    vocab_size=8192,
    hidden_size=2048,
    intermediate_size=1024,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=4,
)


def save(folder: str) -> None:
    """In float32, so that the order of a sum changes no token."""
    torch.manual_seed(0)
    LlamaForCausalLM(CONFIG).save_pretrained(folder)


@functools.cache
def load(folder: str) -> LlamaForCausalLM:
    """Returns this rank's share. Loading takes longer than a turn of decoding."""
    split = DistributedConfig(tp_size=dist.get_world_size())
    return LlamaForCausalLM.from_pretrained(folder, distributed_config=split)
