"""Runs one rank of the doctor's all-reduce: `python -m draftline.launch.doctor.rank FOLDER DEVICE RANK SIZE`."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed


def main(folder: Path, device: str, rank: int, size: int) -> None:
    (folder / f"{rank}.ready").touch()
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=size)
    # The tensor is large enough for NCCL to use the same protocol as for gradients.
    values = torch.full((2**24,), rank + 1.0, device=device)
    distributed.all_reduce(values)
    if not (values == size * (size + 1) / 2).all():
        sys.exit("The sum is wrong: the copies between these GPUs corrupt data.")
    if size > 1:
        (folder / f"{rank}.bandwidth").write_text(str(measure_bandwidth(values.zero_(), size)))
    distributed.barrier()
    os._exit(0)


def measure_bandwidth(zeros: torch.Tensor, size: int) -> float:
    """Returns the bytes a second that each link carries in an all-reduce, which nccl-tests call the bus bandwidth."""
    rounds = 8 if zeros.is_cuda else 1
    zeros[0].item()  # Reading a value waits for the GPU.
    began = time.perf_counter()
    for _ in range(rounds):
        distributed.all_reduce(zeros)
    zeros[0].item()
    return rounds * zeros.nbytes * 2 * (size - 1) / size / (time.perf_counter() - began)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
