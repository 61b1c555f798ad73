"""Makes the backend known to PyTorch, which may call this while either is still being imported."""

import functools
import os
import re
import warnings
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

NAME = "hetlink"

_name = ContextVar("name", default=NAME)  # of the group that is being made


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
    from . import _patches
    from ._group import Group

    _patches.apply()
    return Group(store, rank, size, timeout, _name.get())


def _replace(c10d: Any, replaced: set[str]) -> None:
    """PyTorch picks its own backends by name before it looks for a registered one."""
    make = c10d._new_process_group_helper
    if "nccl" in replaced:
        warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl backend")

    @functools.wraps(make)
    def choose(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        if not _names(backend) & replaced:
            return make(size, rank, ranks, backend, *args, **kwargs)
        # Programs ask for Gloo's name before they use what only it has, or keep data on the CPU.
        name = "gloo" if _names(backend) - {"cpu", "cuda"} == {"gloo"} else NAME
        token = _name.set(name)
        try:
            group, store = make(size, rank, ranks, NAME, *args, **kwargs)
        finally:
            _name.reset(token)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = name, store
        return group, store

    c10d._new_process_group_helper = choose
