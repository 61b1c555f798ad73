"""deep_ep as vLLM, SGLang and Megatron call it. The argument has each rank's device."""

import faulthandler
import json
import os
import sys
import threading

RANK = int(os.environ["RANK"])
DEVICE = sys.argv[1].split(",")[RANK]
if DEVICE == "xpu":
    import xpu_device  # noqa: F401

import deep_ep  # noqa: E402
import hetlink  # noqa: E402
import moe  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from checks import fails  # noqa: E402
from deep_ep.utils import EventHandle, EventOverlap  # noqa: E402

SIZE, LOCAL, WIDTH, CHOICES, MOST = int(os.environ["WORLD_SIZE"]), 2, 512, 3, 40
EXPERTS = SIZE * LOCAL


def tokens_of(rank, seed):
    """Returns a rank's values, choices and weights. One rank has no tokens."""
    random = torch.Generator().manual_seed(100 * seed + rank)
    count = 0 if rank == seed % SIZE else MOST - rank
    picks = torch.rand(count, EXPERTS, generator=random).topk(CHOICES).indices
    picks[torch.rand(picks.shape, generator=random) < 0.2] = -1
    x = torch.randn(count, WIDTH, generator=random).bfloat16()
    return x, picks, torch.rand(count, CHOICES, generator=random)


def own(seed):
    return [x.to(DEVICE) for x in tokens_of(RANK, seed)]


def everyones(seed):
    return [torch.cat(x) for x in zip(*(tokens_of(r, seed) for r in range(SIZE)), strict=True)]


def same(x, expected):
    assert x.dtype == expected.dtype and torch.equal(x.cpu(), expected), (x, expected)


def raises(kind, message, call, *arguments, **keywords):
    fails(lambda: call(*arguments, **keywords), message, kind)


def dispatch(buffer, x, picks, weights=None, after=None, **keywords):
    keywords["previous_event"] = after
    per_rank, per_host, per_expert, mask, _ = buffer.get_dispatch_layout(
        picks, EXPERTS, previous_event=after
    )
    return buffer.dispatch(
        x, None, per_rank, per_host, mask, per_expert, picks, weights, **keywords
    )


def normal(buffer, seed, overlaps, most=0):
    (x, picks, weights), (all_x, all_picks, all_weights) = own(seed), everyones(seed)
    here = all_picks // LOCAL == RANK
    comes, after = here.any(1), EventOverlap(EventHandle()) if overlaps else None
    got, ids, shares, counts, handle, event = dispatch(
        buffer, x, picks, weights, after, async_finish=overlaps, expert_alignment=8,
        num_worst_tokens=most, config=buffer.get_dispatch_config(SIZE),
    )  # fmt: skip
    assert (event.event is not None) == overlaps
    event.current_stream_wait()
    rows, exact = int(comes.sum()), all_picks[here].remainder(LOCAL).bincount(minlength=LOCAL)
    assert len(got) == (most or rows) and counts == (
        [] if most else ((exact + 7) // 8 * 8).tolist()
    )
    same(got[:rows], all_x[comes])
    same(ids[:rows], torch.where(here, all_picks % LOCAL, -1)[comes])
    same(shares[:rows], (all_weights * here)[comes])
    assert ids[rows:].cpu().eq(-1).all()

    same(buffer.dispatch(x.cpu().neg().to(DEVICE), handle)[0][:rows], -all_x[comes])
    summed, shares, event = buffer.combine(got, handle, shares, x, None, buffer.capture(), overlaps)
    with event:
        x, picks, weights = tokens_of(RANK, seed)
    copies = 1 + sum((picks // LOCAL == rank).any(1, keepdim=True) for rank in range(SIZE))
    same(summed, (x.float() * copies).bfloat16())
    same(shares, weights * (picks >= 0))


def with_scales(buffer):
    def quantized(x):
        return x.to(torch.float8_e4m3fn), x[:, :4].float().T.contiguous().T

    x, (all_x, all_picks, _) = tokens_of(RANK, 1)[0], everyones(1)
    (values, scales), *_ = dispatch(buffer, tuple(y.to(DEVICE) for y in quantized(x)), own(1)[1])
    expected = quantized(all_x[(all_picks // LOCAL == RANK).any(1)])
    same(values.view(torch.uint8), expected[0].view(torch.uint8))
    same(scales, expected[1])


def arrived(got, counts, seed):
    """Checks a low-latency dispatch, and returns its tokens as bfloat16."""
    all_x, all_picks, _ = everyones(seed)
    if isinstance(got, tuple):
        values, scales = got
        assert scales.stride() == (SIZE * MOST * scales.size(2), 1, SIZE * MOST)
        if (scales := scales.cpu().contiguous()).dtype == torch.int32:
            scales = 2 ** (scales.view(-1).view(torch.uint8).view(LOCAL, -1, 4) - 127.0)
        got = values.view(torch.uint8).cpu().view(values.dtype).float()
        got = (got * scales.repeat_interleave(128, 2)).bfloat16()
    for expert, count in enumerate(counts.tolist()):
        expected = all_x[(all_picks == RANK * LOCAL + expert).any(1)]
        torch.testing.assert_close(got[expert, :count].cpu(), expected, rtol=0.07, atol=1e-4)
    return got.to(DEVICE)


def came_back(summed, seed):
    x, picks, weights = tokens_of(RANK, seed)
    expected = (x * (weights * (picks >= 0)).sum(1, keepdim=True)).bfloat16()
    torch.testing.assert_close(summed.cpu(), expected, rtol=0.08, atol=1e-3)


def on_another_thread(hook):
    thread = threading.Thread(target=hook)
    thread.start()
    thread.join()


def two_batches(buffer, **fp8):
    """Two calls are out at a time, and their hooks come in any order."""
    batches, out = [own(seed) for seed in (2, 3)], []
    sent = [
        buffer.low_latency_dispatch(x, picks, MOST, EXPERTS, return_recv_hook=True, **fp8)
        for x, picks, _ in batches
    ]
    for seed, (x, picks, weights), (got, counts, handle, _, hook) in zip(
        (2, 3), batches, sent, strict=True
    ):
        on_another_thread(hook)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(got := arrived(got, counts, seed))
        out.append(torch.empty_like(x))
        out.append(
            buffer.low_latency_combine(
                got, picks, weights, handle, False, seed == 2, return_recv_hook=True, out=out[-1]
            )[2]
        )
    for seed, summed, hook in ((3, *out[2:]), (2, *out[:2])):
        hook()
        came_back(summed, seed)


def in_a_graph(buffer):
    x, picks, weights = own(RANK + 1)

    def layer():
        got, _, handle, event, _ = buffer.low_latency_dispatch(
            x, picks, MOST, EXPERTS, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        summed, _, hook = buffer.low_latency_combine(
            got, picks, weights, handle, return_recv_hook=True
        )
        hook()
        got, *_, handle, event = dispatch(
            buffer,
            x,
            picks,
            None,
            buffer.capture(),
            num_worst_tokens=SIZE * MOST,
            async_finish=True,
        )
        return summed, buffer.combine(got, handle, previous_event=event)[0]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        summed, copies = layer()
    for seed in range(RANK + 1, 5 * SIZE + RANK, SIZE):
        for given, new in zip((x, picks, weights), own(seed), strict=True):
            given.copy_(new)
        graph.replay()
        came_back(summed, seed)
        ranks = sum((picks // LOCAL == rank).any(1, keepdim=True) for rank in range(SIZE))
        same(copies, (x.float() * ranks).bfloat16().cpu())


def refusals(buffer):
    x, picks, weights = own(RANK + 1)
    wrong = picks.cpu().clone()
    wrong[5, 1] = EXPERTS if RANK == 1 else 0
    raises(
        hetlink.Error, f"token 5 chooses expert {EXPERTS}", dispatch, buffer, x, wrong.to(DEVICE)
    )
    raises(ValueError, "topk_weights must have the shape", dispatch, buffer, x, picks, weights[1:])
    raises(ValueError, "topk_idx must be torch.int64", dispatch, buffer, x, weights)
    fast = buffer.low_latency_dispatch
    raises(hetlink.Error, "are more than the 3 that a rank may", fast, x, picks, 3, EXPERTS)
    raises(hetlink.Error, "cannot be shared out", fast, x, picks, MOST, EXPERTS + 1)
    raises(NotImplementedError, "use_nvfp4", fast, x, picks, MOST, EXPERTS, use_nvfp4=True)
    raises(NotImplementedError, "get_local_buffer_tensor", buffer.get_local_buffer_tensor, None)
    raises(NotImplementedError, "enable_shrink", deep_ep.Buffer, buffer.group, enable_shrink=True)
    assert not hasattr(deep_ep, "ElasticBuffer") and not hasattr(deep_ep, "HybridEPBuffer")


def main():
    faulthandler.dump_traceback_later(55)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    group = dist.new_group(backend="gloo") if DEVICE == "cuda" else dist.group.WORLD
    hint = deep_ep.Buffer.get_combine_config(SIZE).get_nvl_buffer_size_hint(2 * WIDTH, SIZE)
    buffer = deep_ep.Buffer(group=group, num_nvl_bytes=hint, enable_shrink=False)
    refusals(buffer)
    for seed in range(4):
        normal(buffer, seed, overlaps=bool(seed % 2), most=seed // 2 * SIZE * MOST)
    with_scales(buffer)
    buffer.clean_low_latency_buffer(MOST, WIDTH, EXPERTS)
    for fp8 in ({"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}):
        two_batches(buffer, **fp8)
    if DEVICE == "cuda":
        in_a_graph(buffer)
    last = None if "xpu" in sys.argv[1] else moe.trains_alike(buffer, DEVICE)
    buffer.destroy()
    raises(hetlink.Error, "destroyed", buffer.get_dispatch_layout, own(0)[1], EXPERTS)
    dist.destroy_process_group()
    print(json.dumps({"losses": last}), flush=True)


main()
