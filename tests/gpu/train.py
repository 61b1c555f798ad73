"""An ordinary DDP script. It knows nothing of hetlink."""

import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, LENGTH, WIDTH = 512, 64, 256


class Transformer(nn.Module):
    def __init__(self, vocabulary=VOCABULARY, length=LENGTH, width=WIDTH, heads=4, depth=4):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, vocabulary)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens), self.mask, is_causal=True))


def digest(model):
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy().tobytes()
    return {"weights": hashlib.sha256(weights).hexdigest(), "bytes": len(weights)}


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.use_deterministic_algorithms("CUBLAS_WORKSPACE_CONFIG" in os.environ)
    dist.init_process_group(backend=sys.argv[1])
    torch.manual_seed(dist.get_rank())  # so that only DDP's broadcast makes the replicas equal
    model = DistributedDataParallel(Transformer().cuda(), bucket_cap_mb=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    starts = torch.randint(
        VOCABULARY, (80 * dist.get_world_size(), 1), generator=torch.manual_seed(7)
    )
    data = TensorDataset((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 8, sampler=sampler, num_workers=2, multiprocessing_context="fork")

    losses = []
    for epoch in range(int(os.environ.get("EPOCHS", "2"))):  # each forks new workers
        sampler.set_epoch(epoch)
        for (tokens,) in loader:
            tokens = tokens.cuda()
            with torch.autocast("cuda", torch.bfloat16, enabled="AUTOCAST" in os.environ):
                logits = model(tokens[:, :-1])
                loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        dist.barrier()

    print(json.dumps({"losses": losses, **digest(model)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
