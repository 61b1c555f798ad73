"""PyTorch's collectives each take lists and options, or else single tensors and plain arguments."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

_FIELDS = {"op": "reduceOp", "root": "rootRank"}


def _nested(value: Any, depth: int) -> Any:
    """Puts a tensor, or a list of them, in so many lists."""
    if depth == 0:
        return value
    if isinstance(value, Tensor):
        return [_nested(value, depth - 1)]
    if depth == 2 and value and isinstance(value[0], Tensor):
        return [list(value)]
    return list(value)


def _by_name(keywords: dict[str, Any]) -> list[Any]:
    """Takes the data out of the keywords: outputs before inputs, and tensors before sizes."""
    names = [name for name in keywords if name.startswith(("output", "input", "tensor"))]
    names.sort(key=lambda name: ("split" in name, name.startswith("input")))
    return [keywords.pop(name) for name in names]


def collective(
    options: type, depths: tuple[int, ...], *plain: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a method its data in lists of these depths, and then options, in either form."""

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            data, rest = list(arguments[: len(depths)]), arguments[len(depths) :]
            data += _by_name(keywords) if len(data) < len(depths) else []
            opts = rest[0] if len(rest) == 1 else keywords.get("opts")
            names = (*plain, "timeout")
            if (
                len(data) != len(depths)
                or len(rest) > len(names)
                or keywords.keys() - {*names, "opts"}
            ):
                raise TypeError(f"{method.__name__}() does not take these arguments")
            if not type(opts).__name__.endswith("Options"):
                opts = options()
                for name, value in (*zip(names, rest, strict=False), *keywords.items()):
                    if value is not None:
                        setattr(opts, _FIELDS.get(name, name), value)
            return method(self, *map(_nested, data, depths), opts)

        return call

    return decorate
