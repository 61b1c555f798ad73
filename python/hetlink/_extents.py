"""Which tensors share memory."""

import itertools
from bisect import bisect_left, bisect_right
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


class LastUses:
    """For each address, the last turn in which it was used, or 0."""

    def __init__(self) -> None:
        self._starts, self._turns = [0], [0]  # of stretches, each of which ends at the next

    def note(self, used: Extents, turn: int) -> None:
        for start, end in used:
            i, j = bisect_left(self._starts, start), bisect_right(self._starts, end)
            self._starts[i:j], self._turns[i:j] = (start, end), (turn, self._turns[j - 1])

    def last(self, wanted: Extents) -> int:
        starts = self._starts
        places = ((bisect_right(starts, x) - 1, bisect_left(starts, end)) for x, end in wanted)
        return max((max(self._turns[i:j]) for i, j in places), default=0)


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
