"""Expert parallelism among CUDA, ROCm, Intel XPU and CPU ranks, with the API of DeepEP's Buffer.

docs/experts.md lists what differs. Arguments that tune DeepEP's own kernels have no effect.
"""

import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from . import _api, _devices
from . import _ep_call as core
from ._ep_call import Call, Route
from ._ep_events import EventHandle, EventOverlap
from ._ranks import Ranks

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64

Tokens: TypeAlias = Tensor | tuple[Tensor, Tensor]  # values, or FP8 values and their scales
Hook = Callable[[], None] | None


@dataclasses.dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Each call takes what it needs from PyTorch's allocator, so any Buffer is large enough."""
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class Handle(NamedTuple):
    rank_prefix_matrix: Tensor | None  # on the CPU, unless nobody there has the counts
    route: Route


class LowLatencyHandle(NamedTuple):
    src_info: Tensor
    layout_range: Tensor
    hidden: int
    route: Route


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"hetlink.ep does not offer {what}")


def _refuse_any(method: str, **arguments: object) -> None:
    if given := [name for name, x in arguments.items() if x is not None and x is not False]:
        _refuse(f"{', '.join(given)} in {method}")


def _unoffered(method: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: _refuse(method)


def _rows_and_width(name: str, x: Tensor) -> tuple[int, int]:
    if x.dim() != 2:
        raise ValueError(f"hetlink: {name} must have two dimensions, not {x.dim()}")
    return x.size(0), x.size(1)


def _take_choices(call: Call, experts: Tensor | None, weights: Tensor | None, rows: int) -> None:
    for word, name, x, dtype, flag in (
        ("send_experts", "topk_idx", experts, torch.int64, core.WITH_EXPERTS),
        ("send_weights", "topk_weights", weights, torch.float32, core.WITH_WEIGHTS),
    ):
        if x is not None:
            call.words.choices = call.words.choices or _rows_and_width(name, x)[1]
            call.words.flags |= flag
            call.take(word, name, x, dtype, rows, call.words.choices)


def _take_values(call: Call, x: Tensor, *rows: int) -> None:
    call.set(type=core.type_of(x.dtype), width=x.size(-1))
    call.take("send_values", "x", x, x.dtype, *rows, x.size(-1))


class Buffer:
    """Every rank of the group makes one, on its current device, and then the same calls."""

    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        comm: Any = None,
        enable_shrink: bool = False,
        use_fabric: bool = False,
    ) -> None:
        _refuse_any("Buffer", enable_shrink=bool(enable_shrink))
        if group is not None:
            self.group, self.rank, self.group_size = group, group.rank(), group.size()
            ids: list[Any] = [None] * self.group_size
            dist.all_gather_object(ids, None if self.rank else _api.new_id(), group)
        elif comm is not None:
            self.group, self.rank, self.group_size = comm, comm.Get_rank(), comm.Get_size()
            ids = comm.allgather(None if self.rank else _api.new_id())
        else:
            raise ValueError("hetlink: a Buffer needs a process group, or an MPI communicator")
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy

        self._device, timeout = _devices.current(), dist.default_pg_timeout.total_seconds()
        self._ranks = Ranks(ids[0], self.rank, self.group_size, timeout, on_host=False)
        self._destroy = weakref.finalize(self, self._ranks.close, timeout)
        self._destroy.atexit = False  # type: ignore[misc]
        self._held: list[tuple[int, Call]] = []  # whose tensors a hook has yet to fill
        self._next_combine: Tensor | None = None
        call = self._call(None, False)  # which connects the ranks, and loads the kernel
        call.set(experts=self.group_size, choices=1)
        self._fp8: torch.dtype = getattr(torch, _api.TYPES[call.measure(core.LAYOUT).fp8])

    def _call(self, after: EventOverlap | None, overlaps: bool) -> Call:
        """Those of the normal mode share one stream, and so keep their order."""
        return Call(self._ranks, self._device, True, overlaps, after)

    def _low_latency_call(self, overlaps: bool) -> Call:
        return Call(self._ranks, self._device, overlaps, overlaps)

    def destroy(self) -> None:
        self._destroy()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Programs ask this to learn whether FP8 is offered."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Nothing of this size is made. But programs keep a Buffer for each, which suits it."""
        return 2 * num_max_dispatch_tokens_per_rank * hidden * num_experts

    def get_comm_stream(self) -> Any:
        return self._ranks.own_stream(self._device) if _devices.is_gpu(self._device) else None

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        tokens, _ = _rows_and_width("topk_idx", topk_idx)
        with self._call(previous_event, async_finish) as call:
            call.set(experts=num_experts, tokens=tokens)
            _take_choices(call, topk_idx, None, tokens)
            needs = call.measure(core.LAYOUT)
            per_rank = call.make("per_rank", torch.int32, self.group_size)
            per_expert = call.make("per_expert", torch.int32, num_experts)
            mask = call.make("mask", torch.bool, tokens, self.group_size)
            call.start(needs)
        return per_rank, None, per_expert, mask, call.event

    def dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        values, scales = x if isinstance(x, tuple) else (x, None)
        tokens = handle.route.tokens if handle else _rows_and_width("x", values)[0]
        if expert_alignment < 1:
            raise ValueError(f"hetlink: expert_alignment cannot be {expert_alignment}")
        with self._call(previous_event, async_finish) as call:
            _take_values(call, values, tokens)
            _take_choices(call, topk_idx, topk_weights, tokens)
            if scales is not None:
                call.take_scales(scales, tokens)
            if handle:
                call.follow(handle.route)
                call.words.flags |= core.AGAIN
                needs = call.measure(core.DISPATCH)
            else:
                route, arrived = self._count(
                    call, tokens, is_token_in_rank, num_tokens_per_expert, num_worst_tokens
                )
                route = call.make_route(route, needs := call.measure(core.DISPATCH))

            def like(word: str, y: Tensor | None, dtype: torch.dtype | None = None) -> Any:
                return y if y is None else call.make(word, dtype or y.dtype, rows, y.size(1))

            rows = needs.received
            got = like("receive_values", values), like("receive_scales", scales)
            experts = like("receive_experts", topk_idx, torch.int64)
            weights = like("receive_weights", topk_weights, torch.float32)
            call.start(needs)
        made, counts = None, None
        if not handle:  # only now, since the GPU is idle from the count to the start
            counts = [-(-n // expert_alignment) * expert_alignment for n in arrived]
            matrix = route.counts
            before = None if matrix is None else matrix[:, : self.group_size].cumsum(0).int()
            made = Handle(before, route)
        return got[0] if scales is None else got, experts, weights, counts, made, call.event

    def _count(
        self, call: Call, tokens: int, mask: Tensor | None, per_expert: Tensor | None, most: int
    ) -> tuple[Route, Iterable[int]]:
        """Begins a route, and returns how many tokens each expert gets if the host may wait."""
        if mask is None or per_expert is None:
            raise ValueError("hetlink: a dispatch needs a handle, or get_dispatch_layout's results")
        ranks, experts = self.group_size, per_expert.numel()
        call.take("mask", "is_token_in_rank", mask, torch.bool, tokens, ranks)
        if most:
            call.follow(route := Route(core.BOUNDED, experts, tokens, most))
            return route, []
        call.take("per_expert", "num_tokens_per_expert", per_expert, torch.int32, experts)
        counts = torch.empty(ranks, 2 * ranks, dtype=torch.int32, device=_devices.HOST)
        call.follow(route := Route(core.COUNTED, experts, tokens, counts=counts))
        arrived = (ctypes.c_int32 * (experts // ranks))()
        call.words.arrived = ctypes.addressof(arrived)
        call.start(call.measure(core.COUNT))
        return route, arrived

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        (rows, width), tokens = _rows_and_width("x", x), handle.route.tokens
        with self._call(previous_event, async_finish) as call:
            call.follow(handle.route)
            _take_values(call, x, rows)
            _take_choices(call, None, topk_weights, rows)
            if rows != (needs := call.measure(core.COMBINE)).received:
                raise ValueError(
                    f"hetlink: x has {rows} rows, and the dispatch gave {needs.received}"
                )
            first, second = bias if isinstance(bias, tuple) else (bias, None)
            for word, term in (("bias", first), ("other_bias", second)):
                if term is not None:
                    call.take(word, "bias", term, x.dtype, tokens, width)
            combined, weights = call.make("receive_values", x.dtype, tokens, width), None
            if topk_weights is not None:
                weights = call.make("receive_weights", torch.float32, tokens, call.words.choices)
            call.start(needs)
        return combined, weights, call.event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no memory, so there is nothing to clean."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: object,
    ) -> tuple[Tokens, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        others["dispatch_wait_recv_cost_stats"] = dispatch_wait_recv_cost_stats
        _refuse_any("low_latency_dispatch", **others)
        if x.dtype != torch.bfloat16:
            raise ValueError(f"hetlink: x must be bfloat16, not {x.dtype}")
        (tokens, width), ranks = _rows_and_width("x", x), self.group_size
        route = Route(core.LOW_LATENCY, num_experts, tokens, num_max_dispatch_tokens_per_rank)
        local, rows, dtype = num_experts // ranks, ranks * route.most, x.dtype
        with self._low_latency_call(async_finish and not return_recv_hook) as call:
            call.follow(route)
            _take_values(call, x, tokens)
            _take_choices(call, topk_idx, None, tokens)
            if use_fp8:
                call.words.type = core.type_of(dtype := self._fp8)
                rounds = core.ROUND_SCALES * bool(round_scale) | core.EXPONENTS * bool(use_ue8m0)
                call.words.flags |= core.TO_FP8 | rounds
            needs = call.measure(core.DISPATCH)
            got: Tokens = call.make("receive_values", dtype, local, rows, width)
            if use_fp8:
                kind, each = (torch.int32, 512) if use_ue8m0 else (torch.float32, 128)
                scales = call.make("receive_scales", kind, local, width // each, rows)
                got = got, scales.transpose(1, 2)
            if (tally := cumulative_local_expert_recv_stats) is not None:
                call.fill("tally", "cumulative_local_expert_recv_stats", tally, torch.int32, local)
            counts = call.make("arrived", torch.int32, local)
            origins = call.make("origins", torch.int32, local, rows)
            ranges = call.make("ranges", torch.int64, local, ranks)
            handle = LowLatencyHandle(origins, ranges, width, call.make_route(route, needs))
            hook = self._start_low_latency(call, needs, return_recv_hook)
        return got, counts, handle, call.event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        others["combine_wait_recv_cost_stats"] = combine_wait_recv_cost_stats
        _refuse_any("low_latency_combine", **others)
        if zero_copy:
            if self._next_combine is None:
                raise ValueError("hetlink: zero_copy needs get_next_low_latency_combine_buffer")
            x, self._next_combine = self._next_combine, None
        shape = handle.route.tokens, x.size(-1)
        with self._low_latency_call(async_finish and not return_recv_hook) as call:
            call.follow(handle.route)
            _take_values(call, x, *handle.src_info.shape)
            _take_choices(call, topk_idx, topk_weights, handle.route.tokens)
            needs = call.measure(core.COMBINE)
            if out is None:
                out = call.make("receive_values", x.dtype, *shape)
            else:
                call.fill("receive_values", "out", out, x.dtype, *shape)
            hook = self._start_low_latency(call, needs, return_recv_hook)
        return out, call.event, hook

    def _start_low_latency(self, call: Call, needs: core.Needs, hooked: bool) -> Hook:
        ticket = call.start(needs, hooked)
        self._held = [*self._held[-1:], (ticket, call)] if hooked else []  # the core holds two

        def hook() -> None:
            call.finish(ticket)
            self._held = [held for held in self._held if held[0] > ticket]

        return hook if hooked else None

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        shape = *handle.src_info.shape, handle.hidden
        self._next_combine = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return self._next_combine

    get_local_buffer_tensor = _unoffered("get_local_buffer_tensor")
    internode_dispatch = _unoffered("internode_dispatch; dispatch crosses hosts itself")
    internode_combine = _unoffered("internode_combine; combine crosses hosts itself")
    low_latency_update_mask_buffer = _unoffered("low_latency_update_mask_buffer")
    low_latency_query_mask_buffer = _unoffered("low_latency_query_mask_buffer")
    low_latency_clean_mask_buffer = _unoffered("low_latency_clean_mask_buffer")
