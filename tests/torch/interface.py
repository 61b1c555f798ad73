"""One of three ranks, standing in for Gloo: what a process group offers besides its collectives."""

import gc
import os
import signal
import time
import warnings
from datetime import timedelta
from unittest import mock

import hetlink
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checks import fails
from hetlink import _backlog
from torch._subclasses import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

RANK = int(os.environ["RANK"])
NEXT, PREVIOUS = (RANK + 1) % 3, (RANK - 1) % 3


def describes_itself():
    world = dist.group.WORLD
    assert type(world).__module__.startswith("hetlink") and dist.get_backend() == "gloo"
    assert world.name() == "gloo"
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

    work = dist.isend(torch.ones(2), NEXT)
    dist.recv(x := torch.zeros(3), PREVIOUS)  # as on Gloo
    assert work.wait() and x.tolist() == [1, 1, 0]

    for size, message in ((2, "sent 8 bytes to a receive of 12"), (4, "sends 16 bytes with tag 5")):
        group = dist.new_group(backend="hetlink")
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


def waiting_for_the_last_is_enough():
    for _ in range(8):
        parts = [torch.zeros(1 << 20) for _ in range(3)]
        dist.all_gather(parts, torch.ones(1 << 20), async_op=True).get_future()
        dist.barrier()
        assert parts[-1][-1] == 1


def readers_do_not_wait_for_each_other():
    x, lists = torch.tensor(RANK), [[torch.tensor(9) for _ in range(3)] for _ in range(2)]
    if RANK == 1:
        dist.recv(torch.tensor(9), 0)
    works = [dist.all_gather(parts, x, async_op=True) for parts in lists]
    if RANK == 0:
        dist.send(x, 1)
    assert all(work.wait() for work in works) and lists == [[0, 1, 2]] * 2


def a_long_backlog_slows_no_call():
    """Rank 0 posts all its calls before any can end, and the last needs the first one's result."""
    x, rows = torch.tensor(RANK), torch.zeros(2000, 3, dtype=torch.int64)
    if RANK != 0:
        dist.recv(torch.tensor(9), 0)
    with mock.patch.object(_backlog, "extents", wraps=_backlog.extents) as looks:
        for row in rows:
            dist.all_gather(list(row), x, async_op=True)
    assert (RANK == 0) * len(rows) <= looks.call_count <= 10 * len(rows)
    for peer in (1, 2) if RANK == 0 else ():
        dist.send(x, peer)
    dist.all_reduce(rows[0])
    assert rows.tolist() == [[0, 3, 6]] + [[0, 1, 2]] * 1999


def a_signal_ends_no_receive():
    def ring(*_):
        raise TimeoutError("rung")

    work = dist.irecv(x := torch.zeros(1), PREVIOUS)
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    fails(work.wait, "rung", TimeoutError)
    assert not work.is_completed()
    dist.barrier()
    dist.send(torch.ones(1), NEXT)
    assert work.wait() and x == 1


def factors_keep_the_type():
    half = dist._make_nccl_premul_sum(torch.tensor([0.5]))
    dist.all_reduce(x := torch.full((4,), 4, dtype=torch.bfloat16), half)
    assert x.tolist() == [6] * 4
    fails(lambda: dist.all_reduce(x.long(), half), "int64 with PREMUL_SUM", ValueError)


def a_sparse_sum_does_not_warn():
    """Before PyTorch 2.13 this constructor warns as if check_invariants had not been given."""
    make, x = torch.sparse_coo_tensor, torch.eye(3)[RANK].to_sparse()
    older = mock.patch("torch.sparse_coo_tensor", lambda *arguments, **_: make(*arguments))
    with older, warnings.catch_warnings():
        warnings.simplefilter("error")
        dist.all_reduce(x)
    assert x.to_dense().tolist() == [1, 1, 1]


def a_block_has_one_future():
    world, cpu = dist.group.WORLD, torch.device("cpu")
    world._start_coalescing(cpu)
    for value in (1, 2):
        world.allreduce(torch.tensor(value))
    assert world._end_coalescing(cpu).get_future().wait() == [3, 6]


def leave_a_callback_running():
    def linger(_):
        for _ in range(300):  # longer than destroying waits
            time.sleep(0.01 + 0 * torch.ones(1).item())
        os.write(1, b"passed\n")

    dist.irecv(torch.zeros(1), RANK, tag=77).get_future().then(linger)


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


def modes_and_subclasses_see_the_calls():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            seen.append(str(op))
            return op(*arguments, **keywords or {})

    own, scaled, whole, traded = torch.tensor([RANK + 1.0]), torch.ones(1), *torch.zeros(2, 3)
    with Watching():
        dist.all_gather_into_tensor(whole, own)
        dist.all_to_all_single(traded, whole, [1, 1, 1], [1, 1, 1])
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(2.0))
        sending = dist.isend(own, NEXT, tag=5)
        assert dist.recv(torch.zeros(1), tag=5) == PREVIOUS
        sending.wait()
        dist.reduce(own, 1, dist.ReduceOp.MAX)
    names = [name.split(".")[1] for name in seen if name.startswith("c10d.")]
    assert names == [
        *("_allgather_base_", "alltoall_base_", "allreduce_", "send", "recv_any_source_", "reduce_")
    ]
    assert (whole.tolist(), traded.tolist(), scaled) == ([1, 2, 3], [RANK + 1] * 3, 6)
    assert RANK != 1 or own == 3
    with FakeTensorMode():
        dist.all_reduce(torch.ones(RANK + 1))  # which a real call would refuse
    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert type(pending) is not torch.Tensor and pending.tolist() == [9, 9]


def tensors_that_share_memory():
    x, whole = torch.full((3,), RANK + 1), torch.zeros(9)
    dist.group.WORLD.allreduce_coalesced([x, x, x[1:]]).wait()
    assert x.tolist() == [6] * 3
    whole[:3] = RANK + 1
    dist.group.WORLD.allgather_into_tensor_coalesced(
        [whole[:3], whole[3:6]], whole[1:3].split(1)
    ).wait()
    assert whole[:6].tolist() == [1, 2, 3] * 2


def several_tensors_from_a_rank():
    outputs = [list(torch.zeros(6, 1)) for _ in range(2)]
    own = [torch.tensor([2.0 * RANK + i]) for i in (0, 1)]
    value = dist.group.WORLD.allgather(outputs, own).get_future().wait()
    assert [torch.cat(parts).tolist() for parts in outputs + value] == [list(range(6))] * 4
    by_rank = [list(torch.zeros(2, 1)) for _ in range(3)]
    value = dist.group.WORLD.allgather_coalesced(by_rank, own).get_future().wait()
    assert value == by_rank == [[0, 1], [2, 3], [4, 5]]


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


def splits():
    """Rank 1 is left out at first, and so is in fewer groups than the others."""
    pair = dist.split_group(split_ranks=[[2, 0]])
    assert (pair is None) == (RANK == 1)
    if pair:
        alone = dist.split_group(pair, [[0], [1]])
        assert dist.get_process_group_ranks(alone) == [RANK]
    part = dist.split_group(split_ranks=[[0], [1, 2]])
    dist.all_reduce(x := torch.tensor(RANK + 1), group=part)
    assert x == (5 if RANK else 1)
    dist.destroy_process_group(part)
    fails(lambda: dist.split_group(split_ranks=[[0, 1], [1]]), "not distinct", ValueError)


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
        reached = rf"Rank {RANK} successfully reached monitoredBarrier.* rank 0 \(host"
        fails(lambda: dist.monitored_barrier(monitored), reached)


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
    warnings.filterwarnings("error", module="hetlink")
    dist.init_process_group("gloo")  # whose time-out is half an hour
    for check in (describes_itself, messages, chains_keep_their_order, uneven_inputs, children):
        check()
    waiting_for_the_last_is_enough()
    readers_do_not_wait_for_each_other()
    a_long_backlog_slows_no_call()
    a_signal_ends_no_receive()
    factors_keep_the_type()
    a_sparse_sum_does_not_warn()
    modes_and_subclasses_see_the_calls()
    tensors_that_share_memory()
    several_tensors_from_a_rank()
    a_block_has_one_future()
    splits()
    endings()
    killed_before_first_use()
    leave_a_callback_running()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
