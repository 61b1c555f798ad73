"""Where PyTorch takes for granted that a backend is written in C++."""

import functools
import inspect
import weakref
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from . import _dispatch, _threads
from ._group import Group, require_ranks
from ._work import Base, Deferred, OnStream, Request, Several

_forward_works: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_split_name = ContextVar("split_name", default="")  # of the group that is being made


def _around(owner: Any, wrapper: Any) -> None:
    """Has the wrapper called in place of its namesake, which it gets first."""
    if original := getattr(owner, wrapper.__name__, None):

        @functools.wraps(original)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, wrapper.__name__, call)


def _set_forward_pass_work_handle(original: Any, reducer: Any, work: Any, *rest: Any) -> None:
    """DDP's reducer holds only a work's C++ half, which is useless once the other is collected."""
    _forward_works[reducer] = work
    original(reducer, work, *rest)


def _register_builtin_comm_hook(original: Any, model: Any, kind: Any) -> None:
    """The one in C++ takes no future whose value is from Python."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    if isinstance(model.process_group, Group) and kind == dist.BuiltinCommHookType.FP16_COMPRESS:
        model.register_comm_hook(model.process_group, fp16_compress_hook)
        model.logger._set_comm_hook_name(str(kind))
    else:
        original(model, kind)


def wait(original: Any, future: Any) -> Any:
    """A future's callback may wait for another that the same thread is to complete."""
    _threads.serve_until(future.done)
    return original(future)


def _create_shrunk_process_group(
    original: Any, group: Any, ranks: Any, facts: Any, *rest: Any, **more: Any
) -> Any:
    if not isinstance(group, Group):
        return original(group, ranks, facts, *rest, **more)
    group.setGroupName(facts["new_group_name"])
    group.setGroupDesc(f"{facts['original_group_name']}:shrunk")
    return group


def _set_pg_timeout(original: Any, timeout: timedelta, group: Any = None) -> None:
    if isinstance(ours := group or c10d._get_default_group(), Group):
        ours.set_timeout(timeout)
    else:
        original(timeout, group)


def split_group(
    original: Any,
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    *rest: Any,
    **more: Any,
) -> Any:
    """It wants a bound device, with which DeviceMesh would take another path on GPU ranks."""
    parent = parent_pg or c10d._get_default_group()
    if not isinstance(parent, Group) or not split_ranks:
        return original(parent_pg, split_ranks, timeout, pg_options, group_desc, *rest, **more)
    require_ranks([rank for part in split_ranks for rank in part], parent.size())
    parent.splits += 1
    own = next((part for part in split_ranks if parent.rank() in part), None)
    if own is None:
        return None
    ranks = [dist.get_global_rank(parent, rank) for rank in own]
    token = _split_name.set(f"{parent.group_name}:split:{parent.splits}:{min(own)}")
    try:
        backend = dist.get_backend(parent)
        return dist.new_group(ranks, timeout, backend, None, True, group_desc)
    finally:
        _split_name.reset(token)


def _process_group_name(original: Any, *arguments: Any, **keywords: Any) -> Any:
    """Its own depends on how many groups a rank is in, and ranks meet under the name."""
    return _split_name.get() or original(*arguments, **keywords)


def all_gather_into_tensor_out(group: Group, x: Tensor, size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, x))
    return out


def batch_p2p_ops(group: Group, *lists: list[Any]) -> list[Tensor]:
    results = []
    for op, peer, tag, x in zip(*lists, strict=True):
        sends = op == "isend"
        results.append(x.new_empty(0) if sends else x)
        _register_work(results[-1], (group.send if sends else group.recv)([x], peer, tag))
    return results


def _take_over(ours: Any) -> None:
    """These functional collectives look for a backend inside the group, their last argument."""

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        *data, name = arguments
        group = _resolve_process_group(name) if isinstance(name, str) else name
        return ours(group, *data, **keywords) if isinstance(group, Group) else NotImplemented

    _dispatch.intercept("_c10d_functional", ours.__name__, kernel)


def _hide_from_dynamo(*classes: type) -> None:
    """It would compile these methods when PyTorch's C++ calls them, and cannot."""
    skip = eval_frame._FrameAction.SKIP
    for method in (x for cls in classes for x in vars(cls).values() if inspect.isfunction(x)):
        eval_frame.set_code_exec_strategy(
            method.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )


@functools.cache
def apply() -> None:
    _hide_from_dynamo(Group)  # before its methods are wrapped, and after
    _dispatch.apply()
    _hide_from_dynamo(Group, Base, Deferred, OnStream, Request, Several)
    _take_over(all_gather_into_tensor_out)
    _take_over(batch_p2p_ops)
    _around(dist.Reducer, _set_forward_pass_work_handle)
    _around(DistributedDataParallel, _register_builtin_comm_hook)
    _around(torch._C.Future, wait)
    _around(c10d, _create_shrunk_process_group)
    _around(c10d, _set_pg_timeout)
    _around(c10d, _process_group_name)
    _around(c10d, split_group)
    dist.split_group = c10d.split_group
