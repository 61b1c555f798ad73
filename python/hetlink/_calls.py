"""Turns tensors into calls of hetlink.h, and into what is left to do once those have ended."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _api

_TYPES = {getattr(torch, name, None): code for code, name in enumerate(_api.TYPES)}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_LOGICAL = {"SUM": "MAX", "PRODUCT": "MIN", "MAX": "MAX", "MIN": "MIN"}


def _elements(tensor: Tensor) -> tuple[int, int]:
    """Returns a count and a type, so that ranks which disagree on the type find out."""
    if tensor.dtype in _TYPES:
        return tensor.numel(), _TYPES[tensor.dtype]
    return tensor.nbytes, _api.BYTE


def write(tensor: Tensor, result: Tensor) -> None:
    """Like the core's own writes, it leaves the version alone that autograd checks."""
    if 0 not in tensor.stride() or tensor.is_contiguous():
        tensor.data.copy_(result)
        return
    # An expanded tensor, such as a sum's gradient, has one place for several elements.
    own = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    tensor.data[own].copy_(result[own])
    if not torch.allclose(result[own], result, 0, 0, equal_nan=True):
        raise ValueError("hetlink: elements of the output share memory, but their results differ")


class Reduction:
    """One of PyTorch's operations on one type, which is refused before any rank is involved."""

    def __init__(self, op: Any, dtype: torch.dtype) -> None:
        name = getattr(op, "op", op).name
        self.fold, self.factor = _BITWISE.get(name), None
        if name == "PREMUL_SUM":
            name, self.factor = "SUM", op.__getstate__()[1]
        self.words = 1  # in an element
        if dtype == torch.bool:
            name, dtype = _LOGICAL.get(name, name if self.fold else f"{name} of bool"), torch.uint8
        elif dtype.is_complex and name in ("SUM", "AVG"):
            dtype, self.words = dtype.to_real(), 2
        whole = not (dtype.is_floating_point or dtype.is_complex)
        if whole and self.factor is not None:
            name = "PREMUL_SUM"
        if not (whole if self.fold else dtype in _TYPES and name in _api.OPS):
            raise ValueError(f"hetlink cannot reduce {dtype} with {name}")
        self.name = name
        self.codes = (0, 0) if self.fold else (_TYPES[dtype], _api.OPS.index(name))


class Transfer(NamedTuple):
    tensor: Tensor
    peer: int
    sends: bool


class Calls:
    """One operation. It stages tensors that the device cannot use as they lie."""

    def __init__(self, rank: int, size: int, device: torch.device):
        self._rank, self._size, self.device = rank, size, device
        self._calls: list[_api.Call] = []
        self._lists: list[object] = []  # that the calls point to
        self.buffers: list[Tensor] = []
        self.sequels: list[Callable[[], object]] = []

    def array(self) -> tuple[object, int]:
        return (_api.Call * len(self._calls))(*self._calls), len(self._calls)

    def finish(self) -> None:
        if self.sequels:
            with torch.inference_mode():  # which alone may write any kind of tensor
                for sequel in self.sequels:
                    sequel()

    def _copy(self, x: Tensor, to: Tensor, kind: int, root: int = 0) -> None:
        count, code = _elements(x)
        self._add(x, to, count, kind, code, 0, root)

    def _reduce(self, x: Tensor, to: Tensor, kind: int, how: Reduction, root: int = 0) -> None:
        if (factor := how.factor) is not None:
            factor = factor.to(x.device) if isinstance(factor, Tensor) else factor
            x = self.read((x * factor).to(x.dtype))  # a factor's own type may be wider
        self._add(x, to, to.numel() * how.words, kind, *how.codes, root)

    def _add(self, x: Tensor, to: Tensor, count: int, *codes: int) -> None:
        self.buffers += (x, to)
        self._calls.append(_api.Call(*codes, x.data_ptr(), to.data_ptr(), count))

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).resolve_conj().resolve_neg().contiguous()

    def update(self, tensor: Tensor) -> Tensor:
        usable = self.read(tensor)
        if usable is not tensor:
            self.sequels.append(lambda: write(tensor, usable))
        return usable

    def _gathered(self, tensor: Tensor) -> Tensor:
        whole = torch.empty((self._size, *tensor.shape), dtype=tensor.dtype, device=self.device)
        self.all_gather(whole, tensor)
        return whole

    def _fold(self, tensor: Tensor, how: Reduction, then: Callable[[Tensor], object]) -> None:
        parts, fold = self._gathered(tensor), how.fold
        assert fold
        self.sequels.append(lambda: then(functools.reduce(fold, parts)))

    def all_reduce(self, output: Tensor, tensor: Tensor, how: Reduction) -> None:
        if how.fold:
            self._fold(tensor, how, functools.partial(write, output))
        else:
            out = self.update(output)
            self._reduce(out if output is tensor else self.read(tensor), out, _api.ALL_REDUCE, how)

    def reduce(self, tensor: Tensor, how: Reduction, root: int, to: Tensor | None = None) -> None:
        to = tensor if to is None else to
        if how.fold:
            self._fold(
                tensor,
                how,
                lambda result: root != self._rank or write(to, result.view_as(to)),  # type: ignore[func-returns-value]
            )
        else:
            out = self.update(to) if root == self._rank else self.read(tensor)
            self._reduce(out if to is tensor else self.read(tensor), out, _api.REDUCE, how, root)

    def reduce_scatter(self, output: Tensor, whole: Tensor, how: Reduction) -> None:
        if how.fold:
            shape = (self._size, *output.shape)
            self._fold(whole, how, lambda result: write(output, result.view(shape)[self._rank]))
        else:
            self._reduce(self.read(whole), self.update(output), _api.REDUCE_SCATTER, how)

    def reduce_scatter_list(self, output: Tensor, parts: Sequence[Tensor], how: Reduction) -> None:
        if all(part.numel() == output.numel() for part in parts):
            self.reduce_scatter(output, torch.cat([part.flatten() for part in parts]), how)
            return
        for root, part in enumerate(parts):
            self.reduce(part, how, root, output if root == self._rank else None)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        x = self.read(tensor) if root == self._rank else self.update(tensor)
        self._copy(x, x, _api.BROADCAST, root)

    def all_gather(self, whole: Tensor, tensor: Tensor) -> None:
        self._copy(self.read(tensor), self.update(whole), _api.ALL_GATHER)

    def all_gather_list(self, parts: Sequence[Tensor], tensor: Tensor) -> None:
        if any(part.numel() != tensor.numel() for part in parts):
            self.exchange([tensor] * self._size, parts)
            return
        pairs = list(zip(parts, self._gathered(tensor), strict=True))
        self.sequels.append(lambda: [part.copy_(x.view_as(part)) for part, x in pairs])

    def gather(self, parts: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        """Sends and receives name no root, so one element first shows that all mean the same."""
        token = self._token(tensor)
        count, code = _elements(token)
        self._add(token, token, count, _api.REDUCE, code, _api.OPS.index("MAX"), root)
        self.exchange([*[None] * root, tensor], parts)

    def scatter(self, tensor: Tensor, parts: Sequence[Tensor], root: int) -> None:
        self.broadcast(self._token(tensor), root)
        self.exchange(parts, [*[None] * root, tensor])

    def _token(self, like: Tensor) -> Tensor:
        """Its length tells a call of no elements, which sends nothing, from any other."""
        dtype = like.dtype if like.dtype in _TYPES and like.element_size() > 1 else torch.uint8
        return torch.zeros(1 if like.numel() else 2, dtype=dtype, device=self.device)

    def exchange(self, sends: Sequence[Tensor | None], receives: Sequence[Tensor | None]) -> None:
        """Each sequence has a place for every rank."""
        places = [(x, peer, True) for peer, x in enumerate(sends)]
        places += [(x, peer, False) for peer, x in enumerate(receives)]
        transfers = [Transfer(x, peer, way) for x, peer, way in places if x is not None]
        self.transfer(transfers, _api.ALL_TO_ALL)

    def transfer(self, transfers: Sequence[Transfer], kind: int = _api.EXCHANGE) -> None:
        buffers = [
            ((self.read if way else self.update)(x), peer, way) for x, peer, way in transfers
        ]
        fields = (_api.Transfer(x.data_ptr(), x.nbytes, peer, way) for x, peer, way in buffers)
        array = (_api.Transfer * len(buffers))(*fields)
        self._lists.append(array)
        self.buffers += (x for x, _, _ in buffers)
        self._calls.append(_api.Call(kind, 0, 0, 0, ctypes.addressof(array), 0, len(array)))

    def sum_sparse(self, outputs: Sequence[Tensor], own: Tensor, counts: list[int]) -> None:
        """Each rank's own is coalesced, and has so many entries. All add them up in one order."""
        indices, values = columns = [
            x.new_empty((sum(counts), *x.shape[1:]), device=self.device)
            for x in (own.indices().T, own.values())
        ]
        for x, column in zip((own.indices().T, own.values()), columns, strict=True):
            self.exchange([self.read(x)] * self._size, column.split(counts))

        def add_up() -> None:
            # In PyTorch 2.11 and 2.12 sparse_coo_tensor warns, whatever check_invariants says.
            torch._validate_sparse_coo_tensor_args(indices.T, values, own.shape)
            total = torch.ops.aten._sparse_coo_tensor_unsafe(indices.T, values, own.shape)
            for output in outputs:
                output.copy_(total.coalesce())

        self.sequels.append(add_up)


Operation = Callable[[Calls], None]
