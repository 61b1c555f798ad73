"""One rank of bench_decoding.py: times greedy decoding by its share of the model in a folder."""

import json
import os
import statistics
import sys
import time

import decoder
import torch
import torch.distributed as dist

PROMPT, TOKENS = 16, 12


def main() -> None:
    os.environ["LOCAL_RANK"] = "0"  # by which transformers picks the GPU
    dist.init_process_group("nccl", device_id=0)
    model = decoder.load(sys.argv[1])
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
