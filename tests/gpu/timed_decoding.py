"""One rank of bench_decoding.py: times greedy decoding by its share of the model in a folder."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

PROMPT, TOKENS = 16, 24


def main() -> None:
    os.environ["LOCAL_RANK"] = "0"  # by which transformers picks the GPU
    dist.init_process_group("nccl", device_id=0)
    split = DistributedConfig(tp_size=dist.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=split)
    given, cache, tokens, times = torch.arange(PROMPT, device=model.device)[None], None, [], []
    with torch.no_grad():
        for _ in range(TOKENS):
            start = time.perf_counter()
            output = model(given, past_key_values=cache)
            given, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            tokens.append(given.item())
            times.append(time.perf_counter() - start)
    print(json.dumps({"token": statistics.median(times), "tokens": tokens}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
