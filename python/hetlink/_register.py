"""Makes the backend known to PyTorch, which may call this while either is still being imported."""

import functools
import os
import re
from datetime import timedelta
from typing import Any

NAME = "hetlink"


def register() -> None:
    # Nothing of PyTorch's is imported before this exists, since that import calls it.
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda", "xpu"])
    if replaced := _names(os.environ.get("HETLINK_TORCH_REPLACES", "")):
        _replace(dist.distributed_c10d, replaced | {"undefined"})


def _names(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from ._group import Group

    return Group(store, rank, size, timeout.total_seconds())


def _replace(c10d: Any, replaced: set[str]) -> None:
    """PyTorch picks its own backends by name before it looks for a registered one."""
    make = c10d._new_process_group_helper

    @functools.wraps(make)
    def choose(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        chosen = NAME if _names(backend) & replaced else backend
        return make(size, rank, ranks, chosen, *args, **kwargs)

    c10d._new_process_group_helper = choose
