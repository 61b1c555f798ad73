"""Tensor-parallel decoding among 2 + 2 ranks: the preload beside NCCL's Socket."""

import os
import statistics
import tempfile

import launch
import torch
from contenders import ROUNDS, line
from transformers import LlamaConfig, LlamaForCausalLM
from turns import Job, Jobs

# Each token takes 32 all-reduces of 8 KiB. In float32 the order of a sum changes no token.
MODEL = LlamaConfig(
    vocab_size=8192,
    hidden_size=2048,
    intermediate_size=1024,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=4,
)
LANES = ("tcp", "shm")


def save_model(folder: str) -> None:
    torch.manual_seed(0)
    LlamaForCausalLM(MODEL).save_pretrained(folder)


def rates(jobs: dict[str, Job], folder: str) -> dict[str, list[float]]:
    """Returns the tokens a second of each round."""
    measured: dict[str, list[float]] = {name: [] for name in jobs}
    texts = set()
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            ranks = job.play(f"timed_decoding.py {folder}")
            measured[name].append(1 / max(rank["token"] for rank in ranks))
            texts |= {tuple(rank["tokens"]) for rank in ranks}
    if len(texts) > 1:
        raise SystemExit(f"the ranks decoded different tokens: {texts}")
    return measured


def report(measured: dict[str, list[float]]) -> None:
    print("Tokens a second in each round, and their median's multiple of the first row's")
    peer = statistics.median(next(iter(measured.values())))
    for name, rounds in measured.items():
        gain = statistics.median(rounds) / peer
        print(line(name, [*(f"{rate:.1f}" for rate in rounds), f"{gain:.2f}"]))


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    envs = {"Socket": launch.nccl_socket()}
    envs |= {lane: launch.islands("aabb", lane, **launch.ON_SOCKETS) for lane in LANES}
    with launch.mps(), tempfile.TemporaryDirectory() as folder, Jobs() as jobs:
        started = {name: jobs.start(4, env) for name, env in envs.items()}
        save_model(folder)
        jobs.warm_up()
        report(rates(started, folder))
    for lane in LANES:
        launch.assert_carried(started[lane].results.result(), lane, 1 << 20)


if __name__ == "__main__":
    main()
