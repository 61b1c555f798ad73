"""The process group: PyTorch's collectives, checked and put on a line."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._api import Error
from ._calls import Calls, Reduction
from ._line import Line, Operation, device_for
from ._register import NAME
from ._work import Work, Works

Tensors = list[Tensor]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(f"hetlink: {message}")


def _only(items: Sequence[Any]) -> Any:
    _require(len(items) == 1, f"a rank has one tensor in this call, not {len(items)}")
    return items[0]


def _each(method: Callable[..., None], *lists: Sequence[Any]) -> Operation:
    """Calls a method of Calls with the first item of each list, then with the second, and so on."""

    def operation(calls: Calls) -> None:
        for arguments in zip(*lists, strict=True):
            method(calls, *arguments)

    return operation


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """Collectives share one line. Each direction between two ranks has its own for sends and
    receives, because PyTorch hands those over one at a time and none may wait for another.
    """

    supports_splitting = False

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._name = self._description = ""
        self._lines: dict[str, Line] = {}
        self._lock = threading.Lock()
        self._named_device: torch.device | None = None
        self._block: list[Work] | None = None

    def _line(self, name: str, rank: int, size: int, tensors: Tensors) -> Line:
        _require(all(x.layout == torch.strided for x in tensors), "tensors must be dense")
        with self._lock:
            if name not in self._lines:
                device = device_for(tensors, self._named_device)
                self._lines[name] = Line(self._store, name, rank, size, device)
            return self._lines[name]

    def _note(self, work: Work) -> Work:
        if self._block is not None:
            self._block.append(work)
        return work

    def _submit(self, operation: Operation, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        tensors, own = [*outputs, *inputs], opts.timeout.total_seconds() if opts else 0
        root = getattr(opts, "rootRank", 0)
        _require(0 <= root < self._size, f"root {root} is not one of {self._size} ranks")
        line = self._line("the group", self._rank, self._size, tensors)
        limit = own if own > 0 else self._timeout
        return self._note(line.submit(operation, tensors, outputs, limit))

    def _start_coalescing(self, device: torch.device) -> None:
        self._block = []

    def _end_coalescing(self, device: torch.device) -> Works:
        works, self._block = self._block or [], None
        return Works(works)

    def _require_parts(self, parts: Tensors, like: Tensor) -> None:
        _require(len(parts) == self._size, f"the list has {len(parts)} of {self._size} tensors")
        _require(all(x.dtype == like.dtype for x in parts), "the tensors differ in type")

    def _require_whole(self, whole: Tensor, part: Tensor) -> None:
        _require(
            whole.dtype == part.dtype and whole.numel() == self._size * part.numel(),
            f"{whole.numel()} {whole.dtype} are not {self._size} times {part.numel()} {part.dtype}",
        )

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        opts = opts or dist.AllreduceOptions()
        reductions = [Reduction(opts.reduceOp, x.dtype) for x in tensors]
        return self._submit(_each(Calls.all_reduce, tensors, reductions), tensors, [], opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        x = _only(tensors)
        how, root = Reduction(opts.reduceOp, x.dtype), opts.rootRank
        return self._submit(lambda calls: calls.reduce(x, how, root), tensors, [], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        x, root = _only(tensors), opts.rootRank if opts else 0
        return self._submit(lambda calls: calls.broadcast(x, root), tensors, [], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        for parts, x in zip(outputs, inputs, strict=True):
            self._require_parts(parts, x)
        operation = _each(Calls.all_gather_list, outputs, inputs)
        return self._submit(operation, [x for parts in outputs for x in parts], inputs, opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([list(x) for x in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        for whole, x in zip(outputs, inputs, strict=True):
            self._require_whole(whole, x)
        return self._submit(_each(Calls.all_gather, outputs, inputs), outputs, inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        out, parts = _only(outputs), _only(inputs)
        self._require_parts(parts, out)
        how = Reduction(opts.reduceOp, out.dtype)
        return self._submit(lambda c: c.reduce_scatter_list(out, parts, how), outputs, parts, opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        for out, whole in zip(outputs, inputs, strict=True):
            self._require_whole(whole, out)
        reductions = [Reduction(opts.reduceOp, x.dtype) for x in outputs]
        operation = _each(Calls.reduce_scatter, outputs, inputs, reductions)
        return self._submit(operation, outputs, inputs, opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def _parts_at(self, root: int, lists: list[Tensors], x: Tensor) -> Tensors:
        """Returns the root's side of a gather or a scatter."""
        parts = _only(lists) if root == self._rank else []
        if root == self._rank:
            self._require_parts(parts, x)
        return parts

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        x, root = _only(inputs), opts.rootRank
        parts = self._parts_at(root, outputs, x)
        return self._submit(lambda calls: calls.gather(parts, x, root), parts, inputs, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        x, root = _only(outputs), opts.rootRank
        parts = self._parts_at(root, inputs, x)
        return self._submit(lambda calls: calls.scatter(x, parts, root), outputs, parts, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        for parts in (outputs, inputs):
            self._require_parts(parts, outputs[0])
        return self._submit(lambda calls: calls.exchange(inputs, outputs), outputs, inputs, opts)

    def _split(self, x: Tensor, sizes: list[int]) -> Tensors:
        sizes = sizes or [len(x) // self._size] * self._size
        _require(
            len(sizes) == self._size and sum(sizes) == len(x),
            f"{len(x)} rows cannot be split into {sizes} among {self._size} ranks",
        )
        return list(x.detach().split(sizes))

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        _require(output.dtype == whole.dtype, "the tensors differ in type")
        source = whole.clone() if whole.data_ptr() == output.data_ptr() else whole
        sends, receives = self._split(source, sent), self._split(output, received)
        return self._submit(lambda c: c.exchange(sends, receives), [output], [source], opts)

    def barrier(self, opts: Any = None) -> Work:
        """On a GPU rank too, a tensor on the host has its result only once all ranks have come."""
        if opts and opts.device_ids:
            self._named_device = torch.device("cuda", opts.device_ids[0])
        token = torch.zeros(1, device="cpu")
        how = Reduction(dist.AllreduceOptions().reduceOp, token.dtype)
        return self._submit(lambda calls: calls.all_reduce(token, how), [], [token], opts)

    def _transfer(self, tensors: Tensors, source: int, target: int) -> Work:
        x, peer = _only(tensors), source + target - self._rank
        _require(source != target and 0 <= peer < self._size, f"rank {peer} cannot be a peer")
        name = f"the pair of ranks {source} (its rank 0) and {target}"
        line = self._line(name, int(self._rank == target), 2, tensors)
        work = line.submit(lambda calls: calls.broadcast(x, 0), tensors, tensors, self._timeout)
        return self._note(work)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(tensors, self._rank, peer)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(tensors, peer, self._rank)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise ValueError("hetlink: a receive must name its source")

    def abort(self) -> None:
        for line in list(self._lines.values()):
            line.abort(Error("the group has been aborted"), fatal=False)

    def shutdown(self) -> None:
        for line in list(self._lines.values()):
            line.close()

    def _get_backend(self, device: torch.device) -> "Group":
        """This is the only way in which init_process_group's device_id reaches a group."""
        if device.type == "cuda" and device.index is not None:
            self._named_device = device
        return self

    # PyTorch's C++ asks by these names.

    def getBackendName(self) -> str:
        return NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    allreduce_coalesced = allreduce
    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
