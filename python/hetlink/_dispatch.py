"""Lets dispatch modes, transforms and tensor subclasses see a group's calls, like other backends'.

Only a group in C++ calls the operators of torch.ops.c10d. So such a call goes to a twin of that
kind, and comes back to the group from below the modes and subclasses.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey

from ._group import Group
from ._work import Base, Several

# Each operator, and the method that does its work.
_METHODS: dict[str, Callable[..., Base]] = {
    "allreduce_": Group.allreduce,
    "allreduce_coalesced_": Group.allreduce_coalesced,
    "reduce_": Group.reduce,
    "broadcast_": Group.broadcast,
    "allgather_": Group.allgather,
    "allgather_coalesced_": Group.allgather_coalesced,
    "_allgather_base_": Group.all_gather_single,
    "allgather_into_tensor_coalesced_": Group.all_gather_single,
    "reduce_scatter_": Group.reduce_scatter,
    "_reduce_scatter_base_": Group.reduce_scatter_single,
    "reduce_scatter_tensor_coalesced_": Group.reduce_scatter_single,
    "gather_": Group.gather,
    "gather_into_tensor_": Group.gather_single,
    "scatter_": Group.scatter,
    "alltoall_": Group.alltoall,
    "alltoall_base_": Group.all_to_all_single,
    "send": Group.send,
    "recv_": Group.recv,
    "recv_any_source_": Group.recv_anysource,
}
_libraries: list[Any] = []  # whose kernels last as long as they do
_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


class Call(NamedTuple):
    group: Group
    twin: Any
    reduction: Any  # as it was given, since an operator's copy does not show a factor
    works: list[Base]


class Options(types.SimpleNamespace):
    """What an operator's arguments say, under the names of PyTorch's options."""


_call: ContextVar[Call | None] = ContextVar("call", default=None)


def intercept(space: str, name: str, kernel: Callable[..., Any]) -> None:
    """Puts a kernel above an operator's own, which take over if it returns NotImplemented."""
    if not (overloads := getattr(getattr(torch.ops, space), name, None)):
        return

    def first(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        traced = any(x.is_meta for x in _tensors(arguments))
        if not traced and (result := kernel(*arguments, **keywords)) is not NotImplemented:
            return result
        # Unlike a call to the kernel itself this lets go of the GIL, which Gloo's threads need.
        return overloads.default.redispatch(keys & _BELOW, *arguments, **keywords)

    _libraries.append(torch.library.Library(space, "IMPL"))
    _libraries[-1].impl(overloads.default, first, "BackendSelect", with_keyset=True)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, list | tuple):
            yield from _tensors(x)


def _is_special(x: Tensor) -> bool:
    is_subclass = type(x) is not Tensor and torch._C._dispatch_keys(x).has(DispatchKey.Python)
    return bool(is_subclass or x.is_meta)


def _is_watched() -> bool:
    """By a mode, or by one of torch.func's transforms."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _options(named: dict[str, Any], given: Any) -> Options:
    options = Options(rootRank=named.get("root_rank", 0), rootTensor=named.get("root_tensor", 0))
    options.timeout = timedelta(milliseconds=named.get("timeout", -1))
    if "reduce_op" in named:
        kind = dist.ReduceOp.RedOpType(named["reduce_op"].op())
        options.reduceOp = given if kind == getattr(given, "op", None) else kind
    return options


def _kernel(operator: str, *arguments: Any) -> Any:
    schema = getattr(torch.ops.c10d, operator).default._schema
    names = [argument.name for argument in schema.arguments]
    at, call = names.index("process_group"), _call.get()
    if not call or dist.ProcessGroup.unbox(arguments[at]) is not call.twin:
        return NotImplemented
    named = dict(zip(names[at + 1 :], arguments[at + 1 :], strict=False))
    if "tag" in named:
        rest = list(named.values())
    else:
        rest = [sizes for name, sizes in named.items() if name.endswith("split_sizes")]
        rest.append(_options(named, call.reduction))
    call.works.append(_METHODS[operator](call.group, *arguments[:at], *rest))
    boxed = call.works[-1].boxed()
    return boxed if len(schema.returns) == 1 else (arguments[0], boxed)


@functools.cache
def _register_kernels() -> None:
    """Not before it is needed, since other backends' calls then pass through Python too."""
    for operator in _METHODS:
        intercept("c10d", operator, functools.partial(_kernel, operator))


def _visible(name: str, method: Callable[..., Base]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(group: Group, *arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        if not (_is_watched() or any(map(_is_special, _tensors(values)))):
            return method(group, *arguments, **keywords)
        _register_kernels()
        reductions = (getattr(x, "reduceOp", x) for x in values)
        given = next((x for x in reductions if type(x) is dist.ReduceOp), None)
        ours = Call(group, dist.ProcessGroup(group.rank(), group.size()), given, [])
        token = _call.set(ours)
        try:
            theirs = getattr(ours.twin, name)(*arguments, **keywords)
        finally:
            _call.reset(token)
        return Several(ours.works) if len(ours.works) > 1 else next(iter(ours.works), theirs)

    return call


def apply() -> None:
    for name, method in list(vars(Group).items()):
        if method in _METHODS.values() and hasattr(dist.ProcessGroup, name):
            setattr(Group, name, _visible(name, method))
