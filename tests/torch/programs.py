"""One rank: random programs of every form of every call, whose results must be Gloo's."""

import os
import random
import sys
from datetime import timedelta

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

LIMIT = timedelta(seconds=60)
WHOLE = (torch.int8, torch.uint8, torch.int32, torch.int64)
TYPES = (*WHOLE, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def add_newer_names():
    """An older PyTorch has these calls only under their earlier names."""
    for owner, new, old in (
        (dist, "all_gather_single", "all_gather_into_tensor"),
        (dist, "reduce_scatter_single", "reduce_scatter_tensor"),
        (dist.ProcessGroup, "all_gather_single", "_allgather_base"),
        (dist.ProcessGroup, "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        (dist.ProcessGroup, "reduce_scatter_single", "_reduce_scatter_base"),
        (dist.ProcessGroup, "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        (dist.ProcessGroup, "all_to_all_single", "alltoall_base"),
    ):
        if not hasattr(owner, new):
            setattr(owner, new, vars(owner)[old])


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


class Step:
    """Each method starts a call, and returns its works and the tensors that it fills."""

    def __init__(self, group, seed, awkward):
        self.g, self.rank, self.size = group, group.rank(), group.size()
        self.rng, self.own = random.Random(seed), random.Random(seed * 100 + self.rank)
        self.awkward = awkward  # Gloo takes only dense tensors
        self.dtype, self.root = self.rng.choice(TYPES), self.rng.randrange(self.size)
        self.shape = self.rng.choice([(1,), (7,), (2, 3), (0,), (5, 1, 4), (301, 257)])
        names = ["SUM", "PRODUCT", "MIN", "MAX"] + ["BAND", "BOR", "BXOR"] * (self.dtype in WHOLE)
        self.op = getattr(ReduceOp, self.rng.choice(names))
        self.there = {"group": group, "async_op": self.rng.random() < 0.7}

    def tensor(self, rows=None):
        """Small whole numbers, so that no order of adding rounds."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        x = torch.randint(1, 4, shape, generator=generator).to(self.dtype)
        layout = self.own.choice(["dense", "dense", "gaps", "turned", "offset"])
        if not self.awkward or layout == "dense":
            return x
        if layout == "turned":
            return x.transpose(0, -1).contiguous().transpose(0, -1)
        room = torch.zeros((*shape, 2) if layout == "gaps" else (2, *shape), dtype=self.dtype)
        return (room[..., 1] if layout == "gaps" else room[1]).copy_(x)

    def parts(self):
        return [self.tensor() for _ in range(self.size)]

    def whole(self):
        return self.tensor(self.shape[0] * self.size)

    def any_of(self, *forms):
        return [self.rng.choice(forms)()]

    def all_reduce(self):
        x, g, op = self.tensor(), self.g, self.op
        return self.any_of(
            lambda: dist.all_reduce(x, op, **self.there),
            lambda: g.allreduce(x),
            lambda: g.allreduce([x]),
            lambda: g.allreduce(x, op),
            lambda: g.allreduce([x], op, LIMIT),
            lambda: g.allreduce(tensor=x, op=op, timeout=LIMIT),
            lambda: g.allreduce([x], options("Allreduce", reduceOp=op)),
            lambda: g.allreduce(tensors=[x], opts=options("Allreduce", reduceOp=op)),
        ), x

    def all_reduce_of_several(self):
        xs = [self.tensor(), self.tensor()]
        return self.any_of(
            lambda: self.g.allreduce(xs, self.rng.choice([ReduceOp.SUM, ReduceOp.MAX])),
            lambda: self.g.broadcast(xs, options("Broadcast", rootRank=self.root, rootTensor=1)),
            lambda: self.g.allreduce_coalesced(xs, options("AllreduceCoalesced", reduceOp=self.op)),
        ), xs

    def sparse_all_reduce(self):
        generator = torch.Generator().manual_seed(self.own.getrandbits(32))
        rows = torch.randint(9, (1, self.own.randrange(1, 6)), generator=generator)
        values = torch.randint(1, 4, (rows.numel(), 3), generator=generator).float()
        x = torch.sparse_coo_tensor(rows, values, (9, 3), check_invariants=True)
        return [dist.all_reduce(x, **self.there)], x

    def reduce(self):
        x, g, op, root = self.tensor(), self.g, self.op, self.root
        return self.any_of(
            lambda: dist.reduce(x, op=op, group_dst=root, **self.there),
            lambda: g.reduce(x, root),
            lambda: g.reduce(x, root, op, LIMIT),
            lambda: g.reduce(tensor=x, root=root, op=op),
            lambda: g.reduce([x], options("Reduce", reduceOp=op, rootRank=root)),
        ), x if self.rank == root else None

    def broadcast(self):
        x, g, root = self.tensor(), self.g, self.root
        return self.any_of(
            lambda: dist.broadcast(x, group_src=root, **self.there),
            lambda: dist.broadcast(x, dist.get_global_rank(g, root), **self.there),
            lambda: g.broadcast([x]),
            lambda: g.broadcast(x, root),
            lambda: g.broadcast(tensor=x, root=root, timeout=LIMIT),
            lambda: g.broadcast([x], options("Broadcast", rootRank=root)),
        ), x

    def all_gather(self):
        parts, x, g = self.parts(), self.tensor(), self.g
        return self.any_of(
            lambda: dist.all_gather(parts, x, **self.there),
            lambda: g.allgather(parts, x),
            lambda: g.allgather(parts, x, LIMIT),
            lambda: g.allgather(input_tensor=x, output_tensors=parts),
            lambda: g.allgather([parts], [x]),
            lambda: g.allgather_coalesced([[part] for part in parts], [x]),
        ), parts

    def all_gather_single(self):
        whole, x, g = self.whole(), self.tensor(), self.g
        return self.any_of(
            lambda: dist.all_gather_single(whole, x, **self.there),
            lambda: g.all_gather_single(whole, x),
            lambda: g._allgather_base(input=x, output=whole),
            lambda: g.all_gather_single_coalesced([whole], [x]),
        ), whole

    def reduce_scatter(self):
        x, parts, g, op = self.tensor(), self.parts(), self.g, self.op
        return self.any_of(
            lambda: dist.reduce_scatter(x, parts, op, **self.there),
            lambda: g.reduce_scatter(x, parts),
            lambda: g.reduce_scatter(output=x, input=parts, op=op),
            lambda: g.reduce_scatter([x], [parts], options("ReduceScatter", reduceOp=op)),
        ), x

    def reduce_scatter_single(self):
        x, whole, g = self.tensor(), self.whole(), self.g
        opts = options("ReduceScatter", reduceOp=self.op)
        return self.any_of(
            lambda: dist.reduce_scatter_single(x, whole, self.op, **self.there),
            lambda: g.reduce_scatter_single(x, whole),
            lambda: g._reduce_scatter_base(outputTensor=x, inputTensor=whole, opts=opts),
            lambda: g.reduce_scatter_single_coalesced([x], [whole], opts),
        ), x

    def gather(self):
        x, g, root = self.tensor(), self.g, self.root
        parts = self.parts() if self.rank == root else []
        return self.any_of(
            lambda: dist.gather(x, parts or None, group_dst=root, **self.there),
            lambda: g.gather(parts, x, root),
            lambda: g.gather([parts] if parts else [], [x], options("Gather", rootRank=root)),
        ), parts

    def scatter(self):
        x, g, root = self.tensor(), self.g, self.root
        parts = self.parts() if self.rank == root else []
        return self.any_of(
            lambda: dist.scatter(x, parts or None, group_src=root, **self.there),
            lambda: g.scatter(x, parts, root),
            lambda: g.scatter([x], [parts] if parts else [], options("Scatter", rootRank=root)),
        ), x

    def all_to_all(self):
        table = [[self.rng.randrange(4) for _ in range(self.size)] for _ in range(self.size)]
        sent, received = table[self.rank], [row[self.rank] for row in table]
        out, x = self.tensor(sum(received)), self.tensor(sum(sent))
        if self.rng.random() < 0.4:
            out, x, sent, received = self.whole(), self.whole(), [], []
        named = {"input_split_sizes": sent, "output_split_sizes": received}
        return self.any_of(
            lambda: dist.all_to_all_single(out, x, received, sent, **self.there),
            lambda: self.g.alltoall_base(out, x, received, sent),
            lambda: self.g.all_to_all_single(out, x, received, sent, LIMIT),
            lambda: self.g.all_to_all_single(input=x, output=out, **named),
        ), out

    def barrier(self):
        return self.any_of(
            lambda: dist.barrier(**self.there),
            self.g.barrier,
            lambda: self.g.barrier(LIMIT),
            lambda: self.g.barrier(options("Barrier")),
            lambda: self.g.monitored_barrier(LIMIT, wait_all_ranks=True),
        ), None

    def coalesced(self):
        xs = [self.tensor(), self.tensor()]
        with dist._coalescing_manager(self.g, async_ops=True) as block:
            for x in xs:
                dist.all_reduce(x, group=self.g)
        return block.works, xs

    def transfers(self):
        """Each rank posts its own in an order of its own, so only the tags match them."""
        ops, outs, base = [], [], 16 * self.rng.getrandbits(20)
        for tag in range(base, base + 2 * self.size):
            source, target = self.rng.sample(range(self.size), 2)
            for rank, peer, op in ((source, target, dist.isend), (target, source, dist.irecv)):
                if rank == self.rank:
                    outs.append(self.tensor())
                    ops.append(dist.P2POp(op, outs[-1], None, self.g, tag, peer))
        self.own.shuffle(ops)
        if ops and self.own.random() < 0.5:
            return dist.batch_isend_irecv(ops), outs
        method = {dist.isend: self.g.send, dist.irecv: self.g.recv}
        return [method[x.op]([x.tensor], x.group_peer, x.tag) for x in ops], outs

    def from_any_source(self):
        tag, got = 16 * self.rng.getrandbits(20) + 15, {}
        if self.rank != self.root:
            dist.send(self.tensor(1), group=self.g, tag=tag, group_dst=self.root)
        for _ in range(self.size - 1 if self.rank == self.root else 0):
            x = self.tensor(1)
            got[dist.recv(x, group=self.g, tag=tag)] = x
        return [], got

    def objects(self):
        gathered, shared, mine = [None] * self.size, [self.rank, "x" * self.rank], [None]
        dist.all_gather_object(gathered, {self.rank: self.own.randbytes(self.rank * 99)}, self.g)
        dist.broadcast_object_list(shared, group=self.g, group_src=self.root)
        dist.scatter_object_list(mine, gathered, group=self.g, group_src=self.root)
        return [], torch.tensor(list(repr((gathered, shared, mine)).encode()))

    def functionals(self):
        x, whole = self.tensor(2).contiguous(), self.tensor(self.size).contiguous()
        ops, name = torch.ops._c10d_functional, self.g.group_name
        gathered, got = torch.cat([x] * self.size), torch.zeros_like(x)
        peers = [(self.rank + 1) % self.size, (self.rank - 1) % self.size]
        tag = 16 * self.rng.getrandbits(20)
        ops.wait_tensor(ops.all_gather_into_tensor_out(x, self.size, name, out=gathered))
        if hasattr(ops, "batch_p2p_ops"):  # which is newer than 2.11
            for y in ops.batch_p2p_ops(["isend", "irecv"], peers, [tag, tag], [x, got], name):
                ops.wait_tensor(y)
        return [], [
            gathered,
            got,
            functional.all_reduce(x, "max", self.g) + 0,
            functional.broadcast(x, self.root, self.g) + 0,
            functional.all_gather_tensor(x, 0, self.g) + 0,
            functional.reduce_scatter_tensor(whole, "sum", 0, self.g) + 0,
            functional.all_to_all_single(whole, None, None, self.g) + 0,
        ]


CALLS = list(vars(Step))
CALLS = CALLS[CALLS.index("all_reduce") : CALLS.index("functionals") + 1]


def run(groups, seed, awkward):
    """The program waits for its calls late, and in any order."""
    rng, own, works, results = random.Random(seed), random.Random(seed + dist.get_rank()), [], {}
    for number in range(25):
        group, call, step = rng.choice(groups), rng.choice(CALLS), rng.getrandbits(32)
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            started, results[f"{number}: {call}"] = getattr(Step(group, step, awkward), call)()
            works += filter(None, started)
    own.shuffle(works)
    for work in works:
        work.wait()
    return results


def gloos_threads_get_the_gil(group):
    """hetlink stands above this operator, in which Gloo waits for threads that free tensors."""
    ops, size = torch.ops._c10d_functional, dist.get_world_size()
    for _ in range(200):
        for _ in range(3):
            dist.all_reduce(torch.ones(1000), group=group, async_op=True)
        whole = torch.zeros(size)
        ops.wait_tensor(
            ops.all_gather_into_tensor_out(torch.ones(1), size, group.group_name, out=whole)
        )
        assert whole.sum() == size


def main():
    dist.init_process_group("hetlink", timeout=LIMIT)
    add_newer_names()
    members = [None, [0, dist.get_world_size() - 1]]
    ours, gloos = (
        [dist.new_group(x, LIMIT, name) for x in members] for name in ("hetlink", "gloo")
    )
    for seed in range(int(sys.argv[1])):
        got, wanted = run(ours, seed, True), run(gloos, seed, False)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=f"seed {seed}: {{}}".format)
    gloos_threads_get_the_gil(gloos[0])
    dist.destroy_process_group()
    os.write(1, b"matches\n")


if __name__ == "__main__":
    main()
