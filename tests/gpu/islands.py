"""Runs the workloads in turn, and notes what hetlink sent during each."""

import json
import sys
from functools import partial

import launch
import torch
import torch.distributed as dist
import workloads
from torch.distributed.device_mesh import DeviceMesh


def sent():
    torch.cuda.synchronize()
    return sum(value for name, value in launch.metrics().items() if "sent_bytes" in name)


def main():
    dist.init_process_group("nccl", device_id=0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    mixed, inside, results = dist.new_group([0, 2, 3]), dist.new_group([0, 1]), {}
    for group in (None, mixed, inside):  # the backend sends its probes at the first collective
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    for name, workload in {
        "ddp": workloads.ddp,
        "ddp on a mixed group": partial(workloads.ddp, mixed),
        "ddp inside an island": partial(workloads.ddp, inside),
        "fsdp": partial(workloads.fsdp, mesh),
        "tensor parallel": partial(workloads.tensor_parallel, mesh),
        "pipeline": workloads.pipeline,
        "experts": workloads.experts,
        "objects": workloads.objects,
        "graph": partial(workloads.graph, int(sys.argv[1])),
    }.items():
        before = sent()
        results[name] = {**workload(), "crossed": sent() - before}
    print(json.dumps({"workloads": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
