"""Which tensors share memory."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Extents = list[tuple[int, int]]


def extents(tensors: Sequence[Tensor]) -> Extents:
    def end(x: Tensor) -> int:
        last = sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.element_size())

    return [(x.data_ptr(), end(x)) for x in tensors if x.layout == torch.strided and x.numel()]


def overlap(these: Extents, those: Extents) -> bool:
    return any(start < stop and begin < end for start, end in these for begin, stop in those)


def apart(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the inputs of calls that are made in turn, or copies if one may spoil another's."""
    if len(inputs) == 1:
        return inputs
    spans = []
    for pair in zip(outputs, inputs, strict=True):
        own = extents(pair)
        if overlap(own[:1], own[1:]):  # a call in place
            own = [(min(start for start, _ in own), max(end for _, end in own))]
        spans += own
    shared = any(begin < end for (_, end), (begin, _) in itertools.pairwise(sorted(spans)))
    return [x.clone() for x in inputs] if shared else inputs
