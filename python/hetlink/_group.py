"""The process group: PyTorch's calls, checked and handed to its ranks."""

import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch import Tensor

from . import _devices
from ._api import ANY_RANK, Error
from ._calls import Calls, Operation, Reduction, Transfer, write
from ._devices import HOST
from ._extents import apart
from ._forms import collective
from ._meeting import share_id
from ._ranks import Ranks
from ._register import NAME
from ._work import Base, IntoLists, Message, Several

Tensors = list[Tensor]

# Above any that a program can give.
BARRIER_TAG = 1 << 40
_LOCAL = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(f"hetlink: {message}")


def require_ranks(ranks: Sequence[int], size: int) -> None:
    valid = 0 < len(ranks) == len(set(ranks) & set(range(size)))
    _require(valid, f"{list(ranks)} are not distinct ranks among {size}")


def _only(items: Sequence[Any]) -> Any:
    _require(len(items) == 1, f"a rank has one tensor in this call, not {len(items)}")
    return items[0]


def _require_alike(tensors: Tensors) -> None:
    _require(tensors, "the list of tensors is empty")
    kinds = {(x.dtype, x.shape, x.layout) for x in tensors}
    _require(len(kinds) == 1, "the tensors differ in type, shape or layout")


def _each(
    method: Callable[..., None], outputs: Tensors, inputs: Tensors, *lists: Sequence[Any]
) -> Operation:
    """Calls a method of Calls with the first item of each list, then with the second, and so on."""
    _require(len(outputs) == len(inputs), "the lists differ in length")

    def operation(calls: Calls) -> None:
        for arguments in zip(outputs, apart(outputs, inputs), *lists, strict=True):
            method(calls, *arguments)

    return operation


def _share(calls: Calls, result: Tensor, tensors: Tensors) -> None:
    """Gloo takes several tensors from one rank, and gives each the result."""
    if others := [x for x in tensors if x is not result]:
        calls.sequels.append(lambda: [write(x, result) for x in others])  # type: ignore[func-returns-value]


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """It is its own backend too. The name is "gloo" if it stands in for that alone."""

    supports_shrinking = True
    supports_splitting = supports_coalescing = supports_time_estimate = False
    options = None

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, name: str) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size, self._backend = store, rank, size, name
        self._name = self._description = ""
        self._block: list[Base] | None = None
        self._sequence = self.splits = 0
        limit = timeout.total_seconds()
        self._ranks = Ranks(share_id(store, rank, size, limit), rank, size, limit, name == "gloo")

    def _start(self, title: str, inputs: Tensors, start: Callable[[], Base]) -> Base:
        if torch.autograd._profiler_enabled():
            name = f"{self._backend}:{title}"
            span = torch.autograd._record_function_with_args_enter(name, *inputs)
            work = start()
            work.end_span(span)
        else:
            work = start()
        self._sequence += 1
        if self._block is not None:
            self._block.append(work)
        return work

    def _submit(
        self, title: str, operation: Operation, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Base:
        dense = all(x.layout == torch.strided for x in (*outputs, *inputs))
        _require(dense or title == "sparse_all_reduce", "tensors must be dense")
        root, own = getattr(opts, "rootRank", 0), opts.timeout.total_seconds()
        _require(0 <= root < self._size, f"root {root} is not one of {self._size} ranks")
        limit = own if own > 0 else self._ranks.timeout
        start = functools.partial(self._ranks.submit, operation, outputs, inputs, limit)
        return self._start(title, inputs or outputs, start)

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._block = []

    def _end_coalescing(self, device_type: torch.device) -> Several:
        works, self._block = self._block or [], None
        return Several(works)

    def _require_parts(self, parts: Tensors, like: Tensor) -> None:
        _require(len(parts) == self._size, f"the list has {len(parts)} of {self._size} tensors")
        _require(all(x.dtype == like.dtype for x in parts), "the tensors differ in type")

    def _require_own(self, parts: Tensors, own: Tensor) -> None:
        self._require_parts(parts, own)
        count = parts[self._rank].numel()
        _require(count == own.numel(), f"this rank's part has {count} elements, not {own.numel()}")

    def _require_whole(self, whole: Tensor, part: Tensor) -> None:
        _require(
            whole.dtype == part.dtype and whole.numel() == self._size * part.numel(),
            f"{whole.numel()} {whole.dtype} are not {self._size} times {part.numel()} {part.dtype}",
        )

    @collective(c10d.AllreduceOptions, (1,), "op")
    def allreduce(self, tensors: Tensors, opts: Any) -> Base:
        _require_alike(tensors)
        how = Reduction(opts.reduceOp, tensors[0].dtype)
        local = how.fold or (_LOCAL.get(how.name) if how.factor is None else None)
        _require(local or len(tensors) == 1, "this operation takes one tensor from a rank")
        if tensors[0].is_sparse:
            _require(local is torch.add, "sparse tensors can only be summed")
            return self._sum_sparse(tensors, opts)

        def operation(calls: Calls) -> None:
            own = functools.reduce(local or torch.add, tensors)
            calls.all_reduce(own, own, how)
            _share(calls, own, tensors)

        return self._submit("all_reduce", operation, tensors, [], opts)

    def _sum_sparse(self, tensors: Tensors, opts: Any) -> Base:
        """It first waits for all ranks, to learn how many entries each has."""
        own = functools.reduce(torch.add, tensors).detach().coalesce()
        facts = torch.tensor([own._nnz(), hash((own.sparse_dim(), *own.shape))], device=HOST)
        known = facts.new_empty(self._size, 2)
        gather = functools.partial(Calls.all_gather, whole=known, tensor=facts)
        self._ranks.submit(gather, [known], [facts], self._ranks.timeout).wait()
        counts, shapes = known.T.tolist()
        _require(len(set(shapes)) == 1, "the ranks' sparse tensors differ in shape")
        operation = functools.partial(Calls.sum_sparse, outputs=tensors, own=own, counts=counts)
        return self._submit("sparse_all_reduce", operation, tensors, [own], opts)

    @collective(c10d.AllreduceCoalescedOptions, (1,))
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Base:
        _require(tensors, "the list of tensors is empty")
        reductions = [Reduction(opts.reduceOp, x.dtype) for x in tensors]
        operation = _each(Calls.all_reduce, tensors, tensors, reductions)
        return self._submit("all_reduce", operation, tensors, [], opts)

    @collective(c10d.ReduceOptions, (1,), "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> Base:
        x = _only(tensors)
        how, root = Reduction(opts.reduceOp, x.dtype), opts.rootRank
        return self._submit("reduce", lambda calls: calls.reduce(x, how, root), tensors, [], opts)

    @collective(c10d.BroadcastOptions, (1,), "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> Base:
        _require_alike(tensors)
        _require(0 <= opts.rootTensor < len(tensors), f"there is no tensor {opts.rootTensor}")
        x = tensors[opts.rootTensor]

        def operation(calls: Calls) -> None:
            calls.broadcast(x, opts.rootRank)
            _share(calls, x, tensors)

        return self._submit("broadcast", operation, tensors, [], opts)

    @collective(c10d.AllgatherOptions, (2, 1))
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Base:
        if len(inputs) == 1:
            return self._gather_lists(outputs, inputs, opts)
        # Gloo takes several tensors from one rank, and gives each list all of them.
        _require(len(outputs) == len(inputs), "the lists differ in length")
        _require(
            {len(x) for x in outputs} == {self._size * len(inputs)}, "a list has the wrong length"
        )
        _require_alike([*inputs, *(x for y in outputs for x in y)])
        lists = [parts[i :: len(inputs)] for parts in outputs for i in range(len(inputs))]
        return IntoLists(self._gather_lists(lists, inputs * len(outputs), opts), outputs)

    @collective(c10d.AllgatherOptions, (2, 1))
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Base:
        _require(all(len(x) == len(inputs) for x in outputs), "the lists differ in length")
        lists = [list(x) for x in zip(*outputs, strict=True)]
        return IntoLists(self._gather_lists(lists, inputs, opts), outputs)

    def _gather_lists(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Base:
        _require(len(outputs) == len(inputs), "the lists differ in length")
        pairs = list(zip(outputs, inputs, strict=True))
        for parts, x in pairs:
            self._require_own(parts, x)

        def operation(calls: Calls) -> None:
            for parts, x in pairs:
                calls.all_gather_list(parts, x)

        return self._submit("all_gather", operation, [x for y in outputs for x in y], inputs, opts)

    @collective(c10d.AllgatherOptions, (1, 1))
    def all_gather_single(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Base:
        operation = _each(Calls.all_gather, outputs, inputs)
        for whole, x in zip(outputs, inputs, strict=True):
            self._require_whole(whole, x)
        return self._submit("all_gather", operation, outputs, inputs, opts)

    @collective(c10d.ReduceScatterOptions, (1, 2), "op")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Base:
        out, parts = _only(outputs), _only(inputs)
        self._require_own(parts, out)
        how = Reduction(opts.reduceOp, out.dtype)
        operation = functools.partial(Calls.reduce_scatter_list, output=out, parts=parts, how=how)
        return self._submit("reduce_scatter", operation, outputs, parts, opts)

    @collective(c10d.ReduceScatterOptions, (1, 1))
    def reduce_scatter_single(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Base:
        reductions = [Reduction(opts.reduceOp, x.dtype) for x in outputs]
        operation = _each(Calls.reduce_scatter, outputs, inputs, reductions)
        for out, whole in zip(outputs, inputs, strict=True):
            self._require_whole(whole, out)
        return self._submit("reduce_scatter", operation, outputs, inputs, opts)

    def _parts_at(self, root: int, lists: list[Tensors], x: Tensor) -> Tensors:
        """Returns the root's side of a gather or a scatter."""
        if root != self._rank:
            _require(not any(lists), "only the root has a list of tensors")
            return []
        parts: Tensors = _only(lists)
        self._require_own(parts, x)
        return parts

    @collective(c10d.GatherOptions, (2, 1), "root")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Base:
        x, root = _only(inputs), opts.rootRank
        parts = self._parts_at(root, outputs, x)
        return self._submit("gather", lambda c: c.gather(parts, x, root), parts, inputs, opts)

    @collective(c10d.GatherOptions, (0, 0))
    def gather_single(self, whole: Tensor, x: Tensor, opts: Any) -> Base:
        if opts.rootRank != self._rank:
            return self._submit("gather", lambda c: c.gather([], x, opts.rootRank), [], [x], opts)
        self._require_whole(whole, x)

        def operation(calls: Calls) -> None:
            calls.gather(calls.update(whole).view(self._size, x.numel()).unbind(), x, self._rank)

        return self._submit("gather", operation, [whole], [x], opts)

    @collective(c10d.ScatterOptions, (1, 2), "root")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Base:
        x, root = _only(outputs), opts.rootRank
        parts = self._parts_at(root, inputs, x)
        return self._submit("scatter", lambda c: c.scatter(x, parts, root), outputs, parts, opts)

    @collective(c10d.AllToAllOptions, (1, 1))
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Base:
        for parts in (outputs, inputs):
            self._require_parts(parts, (outputs or inputs or [torch.empty(0)])[0])
        operation = functools.partial(Calls.exchange, sends=inputs, receives=outputs)
        return self._submit("all_to_all", operation, outputs, inputs, opts)

    def _rows(self, x: Tensor, sizes: Sequence[int]) -> list[int]:
        sizes = list(sizes) or [len(x) // self._size] * self._size
        _require(
            len(sizes) == self._size and sum(sizes) == len(x) and min(sizes) >= 0,
            f"{len(x)} rows cannot be split into {sizes} among {self._size} ranks",
        )
        return list(sizes)

    @collective(c10d.AllToAllOptions, (0, 0, 0, 0))
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> Base:
        _require(output.dtype == whole.dtype, "the tensors differ in type")
        sent, received = self._rows(whole, sent), self._rows(output, received)

        def operation(calls: Calls) -> None:
            calls.exchange(calls.read(whole).split(sent), calls.update(output).split(received))

        return self._submit("all_to_all", operation, [output], [whole], opts)

    @collective(c10d.BarrierOptions, ())
    def barrier(self, opts: Any) -> Base:
        """On a GPU rank too, a tensor on the host has its result only once all ranks have come."""
        if opts.device_ids:
            self._ranks.named_index = opts.device_ids[0]
        with torch._C._DisableFuncTorch():
            token = torch.zeros(1, dtype=torch.float32, device=HOST)
            how = Reduction(dist.ReduceOp.SUM, token.dtype)
            operation = _each(Calls.all_reduce, [token], [token], [how])
            return self._submit("barrier", operation, [], [token], opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Rank 0 hears from each rank, and so can name those that are late."""
        limit = self._ranks.timeout if timeout is None else timeout.total_seconds()
        deadline, nothing = time.monotonic() + limit, torch.empty(0, device=HOST)

        def post(peer: int, sends: bool) -> Message:
            return self._ranks.transfer(Transfer(nothing, peer, sends), BARRIER_TAG)

        if self._rank != 0:
            try:
                for work in (post(0, True), post(0, False)):
                    work.wait()
            except Error as error:  # in Gloo's words, for which programs and people search logs
                raise Error(
                    f"Rank {self._rank} successfully reached monitoredBarrier, but received errors "
                    f"while waiting for send/recv from rank 0: {error}"
                ) from None
            return
        late = []
        for peer, work in [(peer, post(peer, False)) for peer in range(1, self._size)]:
            if not work.settle(max(deadline - time.monotonic(), 0)) or work.error:
                late.append(str(peer))
        if late:
            ranks = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {late[0]}"
            cause = "Rank 0 timed out in monitoredBarrier: "
            cause += f"{ranks} failed to pass monitoredBarrier in {limit * 1000:.0f} ms"
            self._ranks.abort(cause)
            raise Error(cause)
        for work in [post(peer, True) for peer in range(1, self._size)]:
            work.wait()

    def _transfer(self, title: str, tensors: Tensors, peer: int, tag: int) -> Base:
        x = _only(tensors)
        _require(x.layout == torch.strided, "tensors must be dense")
        _require(title == "recvAnySource" or 0 <= peer < self._size, f"there is no rank {peer}")
        how = self._ranks.capture if _devices.is_capturing(x.device) else self._ranks.transfer
        start = functools.partial(how, Transfer(x, peer, title == "send"), tag)
        return self._start(title, tensors, start)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Base:
        return self._transfer("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Base:
        return self._transfer("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Base:
        return self._transfer("recvAnySource", tensors, ANY_RANK, tag)

    def _among(self, ranks: Sequence[int], name: str, timeout: timedelta | None) -> "Group":
        """It needs only the ranks that take part."""
        store, place = dist.PrefixStore(name, self._store), list(ranks).index(self._rank)
        timeout = timeout or timedelta(seconds=self._ranks.timeout)
        child = Group(store, place, len(ranks), timeout, self._backend)
        child._ranks.named_index = self._ranks.named_index
        return child

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        require_ranks(ranks, self._size)
        if self._rank not in ranks:
            return None
        name = group_name or f"{self._name}:split:{sorted(ranks)}"
        child = self._among(sorted(ranks), name, timeout)
        child._name, child._description = name, group_desc or f"{self._description}:split"
        return child

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts: object = None
    ) -> "Group":
        _require(self._rank not in ranks_to_exclude, "a rank cannot exclude itself")
        if shrink_flags:
            self.abort()
        ranks = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        return self._among(ranks, f"shrunk to {ranks}", None)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = timedelta(minutes=30),
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "Group":
        """As in PyTorch, ranks take their places in the order in which they come."""
        merged = Group(store, (store.add("merged", 1) - 1) % size, size, timeout, self._backend)
        merged._name = group_name or f"{self._name}:merge"
        merged._description = group_desc or f"{self._description}:merge"
        return merged

    def abort(self) -> None:
        self._ranks.abort("the group has been aborted", fatal=False)
        self.shutdown()

    def shutdown(self) -> None:
        self._ranks.close(self._ranks.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._ranks.timeout = timeout.total_seconds()

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [HOST, *map(torch.device, _devices.kinds())]

    def _get_backend(self, device: torch.device) -> "Group":
        """This is the only way in which init_process_group's device_id reaches a group."""
        if _devices.is_gpu(device) and device.index is not None:
            self._ranks.named_index = device.index
        return self

    def _get_backend_name(self) -> str:
        return self._backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def _has_hooks(self) -> bool:
        return False

    # PyTorch's C++ asks by these names.

    def getBackendName(self) -> str:
        return NAME  # given "gloo", it would look for Gloo's own objects

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    name = _get_backend_name
    get_backend = _get_backend
    _set_default_timeout = set_timeout
    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single
    # Their other names.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base, gather_into_tensor = all_to_all_single, gather_single
