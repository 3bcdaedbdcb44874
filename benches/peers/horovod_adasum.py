"""Horovod's Adasum on two ranks. The arguments are the tensors' lengths."""

import sys
import time
from statistics import median

import horovod.torch as hvd
import torch

RUNS = 21


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    pattern = torch.tensor([1, hvd.rank()], dtype=torch.float32)
    inputs = [pattern.repeat(int(length) // 2) for length in sys.argv[1:]]
    tensors = [tensor.clone() for tensor in inputs]
    times = []
    for _ in range(RUNS + 1):
        for number, tensor in enumerate(tensors):
            tensor.copy_(inputs[number])
        hvd.barrier()
        start = time.perf_counter()
        handles = [
            hvd.allreduce_async_(tensor, name=f"tensor {number}", op=hvd.Adasum)
            for number, tensor in enumerate(tensors)
        ]
        for handle in handles:
            hvd.synchronize(handle)
        times.append(time.perf_counter() - start)
        assert all(tensor[-2:].tolist() == [1.25, 0.75] for tensor in tensors)
    if hvd.rank() == 0:
        print(median(times[1:]))


main()
