"""Saves gradients of a real training step, one for each rank: gradients.py FOLDER RANKS.

GPT-2's twelve layers learn Python's own sources under autocast. The tokens are bytes, so
that no embedding has rows of zeros, which would flatter packing.
"""

import json
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, BATCH, LENGTH, KEPT = 100, 8, 512, 1 << 26


def main() -> None:
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    torch.manual_seed(0)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(source.read_bytes() for source in sources))
    tokens = torch.frombuffer(text, dtype=torch.uint8).cuda().long()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=LENGTH, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    losses = []
    for step in range(STEPS + ranks):
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1), device="cuda")
        batch = tokens[starts + torch.arange(LENGTH, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        if step < STEPS:
            optimizer.step()
        else:
            gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
            torch.save(gradient[:KEPT].cpu(), folder / f"{step - STEPS}.pt")
    print(json.dumps({"losses": [losses[0], losses[-1]]}))


if __name__ == "__main__":
    main()
