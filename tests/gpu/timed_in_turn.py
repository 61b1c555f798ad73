"""Runs several of the timed scripts in one process group, since starting takes longer than they do.

Each argument is a script's command line.
"""

import contextlib
import io
import json
import runpy
import shlex
import sys
from unittest import mock

import launch
import torch
import torch.distributed as dist


def play(command: str) -> dict[str, float]:
    script, *args = shlex.split(command)
    sys.argv = [str(launch.HERE / script), *args]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(sys.argv[0], run_name="__main__")
    torch.cuda.empty_cache()
    result = json.loads(out.getvalue())
    rows = {f"{size} B": times["median"] for size, times in result.get("sizes", {}).items()}
    return (
        rows | result.get("times", {}) | {k: result[k] for k in ("queued", "step") if k in result}
    )


dist.init_process_group("nccl", device_id=0)
with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
    rows = {name: time for command in sys.argv[1:] for name, time in play(command).items()}
print(json.dumps({"rows": rows}))
dist.destroy_process_group()
