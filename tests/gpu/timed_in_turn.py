"""One rank of a job in turns.py: runs the timed scripts that it is told to, and rests between them.

Takes the port of the store that has the commands, and its job's name.
"""

import contextlib
import io
import itertools
import json
import os
import runpy
import shlex
import sys
from datetime import timedelta
from unittest import mock

import launch
import torch
import torch.distributed as dist


def play(command: str) -> str:
    script, *args = shlex.split(command)
    sys.argv = [str(launch.HERE / script), *args]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(sys.argv[0], run_name="__main__")
    torch.cuda.empty_cache()
    return out.getvalue()


port, job = sys.argv[1:]
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(port), timeout=timedelta(hours=1))
dist.init_process_group("nccl", device_id=0)
with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
    for turn in itertools.count():
        if not (command := store.get(f"{job} {turn}").decode()):
            break
        store.set(f"{job} {turn} {dist.get_rank()}", play(command))
print(json.dumps({}))
dist.destroy_process_group()
