"""One process of a JAX job, which opens NCCL itself and looks its functions up."""

import json
import os

import jax
import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

coordinator = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(coordinator, SIZE, RANK, [0], coordinator_bind_address=coordinator)
pattern = (np.arange(1 << 20) % 1021 + 1).astype(np.float32)[None]
total = jax.pmap(lambda x: jax.lax.psum(x, "ranks"), axis_name="ranks")
for turn in range(1, 4):
    got = np.asarray(total(pattern * turn * (RANK + 1)))
    assert np.array_equal(got, pattern * turn * SIZE * (SIZE + 1) / 2), got
print(json.dumps({"devices": jax.device_count()}))
