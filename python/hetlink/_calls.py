"""Turns tensors into calls on a communicator."""

import functools
from collections.abc import Sequence
from typing import Any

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


class Reduction:
    """One of PyTorch's operations on one type, which is refused before any rank is involved."""

    def __init__(self, op: Any, dtype: torch.dtype) -> None:
        name = op.op.name
        self.fold, self.factor = _BITWISE.get(name), None
        if name == "PREMUL_SUM":
            name, self.factor = "SUM", op.__getstate__()[1]
        if dtype == torch.bool:
            name, dtype = _LOGICAL.get(name, f"{name} of bool"), torch.uint8
        known = not dtype.is_floating_point if self.fold else dtype in _TYPES and name in _api.OPS
        if not known:
            raise ValueError(f"hetlink cannot reduce {dtype} with {name}")
        self.codes = () if self.fold else (_TYPES[dtype], _api.OPS.index(name))


class Calls:
    """What one operation may do. It stages tensors that the device cannot use as they lie."""

    def __init__(self, handle: int, rank: int, size: int, device: torch.device, stream: int):
        self._handle, self._rank, self._size = handle, rank, size
        self._device, self._stream = device, stream
        self._staged: list[tuple[Tensor, Tensor]] = []

    def _call(self, name: str, *arguments: object) -> None:
        words = (x.data_ptr() if isinstance(x, Tensor) else x for x in arguments)
        _api.call(name, self._handle, *words, self._stream)

    def _read(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device).resolve_conj().resolve_neg().contiguous()

    def _update(self, tensor: Tensor) -> Tensor:
        usable = self._read(tensor)
        if usable is not tensor:
            self._staged.append((tensor, usable))
        return usable

    def _empty(self, like: Tensor) -> Tensor:
        return torch.empty((self._size, *like.shape), dtype=like.dtype, device=self._device)

    def _scaled(self, tensor: Tensor, how: Reduction) -> Tensor:
        return tensor if how.factor is None else self._read(tensor * how.factor)

    def _folded(self, tensor: Tensor, how: Reduction) -> Tensor:
        assert how.fold
        parts = self._empty(tensor)
        self.all_gather(parts, tensor)
        return functools.reduce(how.fold, parts)

    def finish(self) -> None:
        for tensor, staged in self._staged:
            tensor.copy_(staged)

    def all_reduce(self, tensor: Tensor, how: Reduction) -> None:
        x = self._update(tensor)
        if how.fold:
            x.copy_(self._folded(x, how))
        else:
            self._call("all_reduce", self._scaled(x, how), x, x.numel(), *how.codes)

    def reduce(self, tensor: Tensor, how: Reduction, root: int) -> None:
        x = self._update(tensor)
        if how.fold:
            result = self._folded(x, how)
            x.copy_(result if root == self._rank else x)
        else:
            self._call("reduce", self._scaled(x, how), x, x.numel(), *how.codes, root)

    def reduce_scatter(self, output: Tensor, whole: Tensor, how: Reduction) -> None:
        out, x = self._update(output), self._read(whole)
        if how.fold:
            out.copy_(self._folded(x, how).view(self._size, *out.shape)[self._rank])
        else:
            self._call("reduce_scatter", self._scaled(x, how), out, out.numel(), *how.codes)

    def reduce_scatter_list(self, output: Tensor, parts: Sequence[Tensor], how: Reduction) -> None:
        if all(part.numel() == output.numel() for part in parts):
            self.reduce_scatter(output, torch.cat([part.flatten() for part in parts]), how)
            return
        for root, part in enumerate(parts):
            mine = root == self._rank
            self.reduce(output.copy_(part.view_as(output)) if mine else part.clone(), how, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        x = self._read(tensor) if root == self._rank else self._update(tensor)
        self._call("broadcast", x, x, *_elements(x), root)

    def all_gather(self, whole: Tensor, tensor: Tensor) -> None:
        x = self._read(tensor)
        self._call("all_gather", x, self._update(whole), *_elements(x))

    def all_gather_list(self, parts: Sequence[Tensor], tensor: Tensor) -> None:
        if any(part.shape != tensor.shape for part in parts):
            self.exchange([tensor] * self._size, parts)
            return
        whole = self._empty(tensor)
        self.all_gather(whole, tensor)
        self._staged.extend(zip(parts, whole, strict=True))

    def gather(self, parts: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        """Sends and receives name no root, so one element first shows that all mean the same."""
        token = self._token(tensor)
        self._call("reduce", token, token, *_elements(token), _api.OPS.index("MAX"), root)
        self.exchange([*[None] * root, tensor], parts)

    def scatter(self, tensor: Tensor, parts: Sequence[Tensor], root: int) -> None:
        self.broadcast(self._token(tensor), root)
        self.exchange(parts, [*[None] * root, tensor])

    def _token(self, like: Tensor) -> Tensor:
        """Its length tells a call of no elements, which sends nothing, from any other."""
        dtype = like.dtype if like.dtype in _TYPES and like.element_size() > 1 else torch.uint8
        return torch.zeros(1 if like.numel() else 2, dtype=dtype, device=self._device)

    def exchange(self, sends: Sequence[Tensor | None], receives: Sequence[Tensor | None]) -> None:
        """Each sequence has a place for every rank."""
        buffers = [(self._read(x), peer, 1) for peer, x in enumerate(sends) if x is not None]
        buffers += [(self._update(x), peer, 0) for peer, x in enumerate(receives) if x is not None]
        transfers = (_api.Transfer(x.data_ptr(), x.nbytes, peer, way) for x, peer, way in buffers)
        self._call("exchange", (_api.Transfer * len(buffers))(*transfers), len(buffers))
