"""Float32 all-reduce between two ranks through PyTorch: hetlink beside Gloo and NCCL."""

import launch

SIZES = {"8 B": 8, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
TUNED = {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "1", "NCCL_MIN_NCHANNELS": "4"}

# Name: backend, environment, and the lane that must have carried the bytes.
CONTENDERS = {
    "Gloo": ("gloo", launch.gloo(), None),
    "NCCL Socket": ("nccl", launch.nccl_socket(), None),
    "NCCL Socket, tuned": ("nccl", launch.nccl_socket(**TUNED), None),
    "hetlink shm": ("nccl", launch.hetlink("shm"), "shm"),
    "hetlink tcp": ("nccl", launch.hetlink("tcp"), "tcp"),
}


def main() -> None:
    largest = max(SIZES.values())
    print(f"{'median µs':20}" + "".join(f"{size:>10}" for size in SIZES) + "      GB/s  pinned")
    seconds = {}
    with launch.mps():
        for name, (backend, env, lane) in CONTENDERS.items():
            results = launch.run(["timed.py", backend, *map(str, SIZES.values())], 2, env)
            if lane and min(launch.sent(result, lane) for result in results) < 20 * largest:
                raise SystemExit(f"the data did not go through lane {lane}")
            slowest = [max(pair) for pair in zip(*(r["seconds"] for r in results), strict=True)]
            seconds[name] = slowest
            pinned = f"  {max(r['pinned'] for r in results) / 2**20:.1f} MiB" if lane else ""
            row = "".join(f"{s * 1e6:10.0f}" for s in slowest)
            print(f"{name:20}{row}{largest / slowest[-1] / 1e9:10.2f}{pinned}", flush=True)

    print(f"\nOn {results[0]['gpu']}, under MPS, over loopback:")
    for name in ("hetlink shm", "hetlink tcp"):
        gloo, socket, tuned = (seconds[x] for x in ("Gloo", "NCCL Socket", "NCCL Socket, tuned"))
        ours = seconds[name]
        print(
            f"{name}: 256 MiB at {gloo[-1] / ours[-1]:.1f} times Gloo's rate and"
            f" {tuned[-1] / ours[-1]:.2f} times tuned Socket's;"
            f" 8 B in {ours[0] / socket[0]:.2f} of Socket's time"
        )


if __name__ == "__main__":
    main()
