"""One of three ranks, standing in for Gloo: what a process group offers besides its collectives."""

import gc
import os
import time
from datetime import timedelta

import hetlink
import torch
import torch.distributed as dist
from faults import fails
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
NEXT, PREVIOUS = (RANK + 1) % 3, (RANK - 1) % 3


def describes_itself():
    world = dist.group.WORLD
    assert type(world).__module__.startswith("hetlink") and dist.get_backend() == "gloo"
    assert world._device_types == [torch.device("cpu")]
    before = world._get_sequence_number_for_group()
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
    assert world._get_sequence_number_for_group() == before + 1
    assert [e.input_shapes for e in profile.events() if e.name == "gloo:all_reduce"] == [[[2, 3]]]


def messages():
    """The receives come first, are large, and include one from the rank itself."""
    count = 1 << 20
    outs = [torch.zeros(count) for _ in range(2)]
    ops = [dist.P2POp(dist.irecv, x, peer) for x, peer in zip(outs, (PREVIOUS, RANK), strict=True)]
    ops += [dist.P2POp(dist.isend, torch.full((count,), RANK + 1.0), x) for x in (NEXT, RANK)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert [x.unique().tolist() for x in outs] == [[PREVIOUS + 1], [RANK + 1]]

    sends = [dist.isend(torch.tensor(i), NEXT) for i in range(600)]  # more than a channel's window
    for i in range(600):
        dist.recv(x := torch.tensor(-1), PREVIOUS)
        assert x == i
    assert all(work.wait() for work in sends)

    for size, message in ((2, "sent 8 bytes to a receive of 12"), (4, "sends 16 bytes with tag 5")):
        group = dist.new_group()
        if RANK == 0:
            fails(dist.irecv(torch.zeros(3), 1, group, 5).wait, message)
        elif RANK == 1:
            work = dist.isend(torch.zeros(size), 0, group, 5)
            work.wait() if size < 3 else fails(work.wait, message)


def chains_keep_their_order():
    """Each call needs the copy that ends the one before."""
    x = torch.ones(4, 6)
    works = [dist.all_reduce(part, async_op=True) for part in (x.T, x, x[:, ::2], x)]
    works[-1].wait()
    assert x[0].tolist() == [81, 27] * 3
    for _ in range(200):
        future = (work := dist.all_reduce(x.zero_(), async_op=True)).get_future()
        assert work.wait() and future.done()


def uneven_inputs():
    """DDP's C++ keeps a work that nothing in Python refers to."""
    for settings in ({}, {"find_unused_parameters": True}):
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), **settings)
        with model.join(divide_by_initial_world_size=False):
            for _ in range(RANK + 1):
                model.zero_grad()
                loss = model(torch.ones(1)).sum()
                gc.collect()
                loss.backward()
                assert model.module.weight.grad == 1


def children():
    child = dist.group.WORLD.split_group([0, 2] if RANK != 1 else [1], group_name=f"of {RANK % 2}")
    child.allreduce(x := torch.tensor(RANK + 1)).wait()
    assert (x.item(), child.group_name) == (2 if RANK == 1 else 4, f"of {RANK % 2}")
    store = dist.PrefixStore("merging", dist.group.WORLD.get_group_store())
    merged = child.merge_remote_group(store, 3)
    merged.allreduce(x := torch.tensor(1 << merged.rank())).wait()
    assert x == 7
    child.shutdown()
    merged.shutdown()


def endings():
    pending, aborted, hasty, monitored = (dist.new_group() for _ in range(4))
    receive = dist.irecv(torch.zeros(1), PREVIOUS, pending)
    dist.isend(torch.zeros(1), NEXT, pending, tag=1)
    dist.destroy_process_group(pending)  # which must not wait for either
    fails(receive.wait, "closed|has left")

    if RANK == 0:
        works = (
            dist.all_reduce(torch.ones(1), group=aborted, async_op=True),
            dist.irecv(torch.ones(1), None, aborted),
        )
        dist.distributed_c10d._abort_process_group(aborted)
        for work in works:
            fails(work.wait, "aborted")
        hasty.set_timeout(timedelta(seconds=0.2))
        fails(lambda: dist.barrier(hasty), "its timeout of 200ms")
        barrier = lambda: dist.monitored_barrier(monitored, timedelta(seconds=1), True)  # noqa: E731
        fails(barrier, "Ranks 1, 2 failed to pass")
    dist.barrier()
    if RANK != 0:
        fails(lambda: dist.barrier(hasty), r"rank 0 \(host.* its timeout")


def killed_before_first_use():
    groups = [dist.new_group() for _ in range(2)]
    dist.barrier()
    if RANK == 2:
        time.sleep(0.5)
        os.write(1, b"passed\n")
        os._exit(0)  # like a kill, but the launcher lets the others live
    fails(lambda: dist.recv(torch.ones(1), 2, groups[0]), r"rank 2 \(host")
    fails(lambda: dist.barrier(groups[1]), r"rank 2 \(host", hetlink.Error)


def main():
    dist.init_process_group("gloo")  # whose time-out is half an hour
    for check in (describes_itself, messages, chains_keep_their_order, uneven_inputs, children):
        check()
    endings()
    killed_before_first_use()
    dist.destroy_process_group()
    os.write(1, b"passed\n")


if __name__ == "__main__":
    main()
