"""One of two ranks, standing in for Gloo: what programs do around their calls."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import fails
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])


def a_handler_may_use_the_group():
    def save(*_):
        dist.send(torch.ones(1), 1)
        dist.barrier()

    if RANK == 1:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(x := torch.ones(2), async_op=True)
    if RANK == 0:
        signal.signal(signal.SIGALRM, save)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    else:
        dist.barrier()
    assert work.wait() and x.tolist() == [2, 2]


def a_handler_that_raises_loses_no_result():
    """The call ends after the signal has come, and before the wait looks up."""

    def ring(*_):
        raise KeyboardInterrupt

    parts = [torch.zeros(1), torch.zeros(1)]
    dist.barrier()
    if RANK == 1:
        time.sleep(0.06)
    work = dist.all_gather(parts, torch.tensor([RANK + 1.0]), async_op=True)
    if RANK == 0:
        signal.signal(signal.SIGALRM, ring)

        def wait_for_it():
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            work.wait()
            time.sleep(60)

        fails(wait_for_it, "", KeyboardInterrupt)
    assert work.wait() and parts == [1, 2]


def a_callback_may_wait_for_a_later_future():
    if RANK == 1:
        dist.recv(torch.ones(1), 0)
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    both = first.then(lambda done: done.value()[0] + second.wait()[0])
    if RANK == 0:
        dist.send(torch.ones(1), 1)
    assert both.wait() == 4


def the_built_in_hook_compresses():
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(torch.tensor([1.0001 + 2 * RANK])).sum().backward()
    assert model.module.weight.grad == 2
    assert "FP16_COMPRESS" in model._get_ddp_logging_data()["comm_hook"]


def autograd_sees_no_copy():
    x = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    dist.all_reduce((y := x.relu()).detach())
    y.sum().backward()
    assert y.unique() == 2

    dist.all_reduce(expanded := torch.ones(2, 1).expand(2, 3))
    assert expanded.tolist() == [[2] * 3] * 2
    group, x = dist.new_group(), torch.arange(3.0) if RANK else torch.ones(1).expand(3)
    work = dist.all_reduce(x, group=group, async_op=True)
    work.wait() if RANK else fails(work.wait, "share memory", ValueError)


def the_callers_modes_change_nothing():
    def loss(x):
        dist.all_reduce(factor := torch.ones(2))
        dist.barrier()
        return (x * factor).sum()

    assert torch.func.grad(loss)(torch.ones(2)).tolist() == [2, 2]
    with torch.autocast("cpu", torch.bfloat16):
        dist.reduce_scatter(x := torch.zeros(2).half(), [torch.ones(2).half()] * 2)
    assert x.tolist() == [2, 2]
    dist.broadcast(torch.ones(2, device="meta"), 0)


def splits_that_disagree_mix_no_two_steps():
    group = dist.new_group()

    def step(to_second):
        sent = torch.ones(4 + to_second)
        dist.all_to_all_single(torch.zeros(8), sent, [4, 4], [4, to_second], group)

    step(4)
    if RANK == 0:
        step(0)
    fails(lambda: step(4), "the ranks made different calls")


dist.init_process_group("gloo", timeout=timedelta(seconds=60))
for check in (
    a_handler_may_use_the_group,
    a_handler_that_raises_loses_no_result,
    a_callback_may_wait_for_a_later_future,
    the_built_in_hook_compresses,
    autograd_sees_no_copy,
    the_callers_modes_change_nothing,
    splits_that_disagree_mix_no_two_steps,
):
    check()
dist.destroy_process_group()
print("passed")
