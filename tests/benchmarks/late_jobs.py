"""The jobs of the benchmark `late_ranks`. `python late_jobs.py NAME` runs one; `# late` marks the line to name."""

import ctypes
import os
import random
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

WARM_UP = 12


class Wanted(NamedTuple):
    backend: str
    size: int
    late: tuple[int, ...]
    """Empty where no rank may be named."""


WANTED = {}


def job(backend, size, late=()):
    def register(function):
        WANTED[function.__name__] = Wanted(backend, size, late)
        return function

    return register


def steps(rank):
    for step in range(10**9):
        if step == WARM_UP:
            Path(f"ready.{rank}").touch()
        yield step


def compute(seconds):
    ends = time.thread_time() + seconds
    while time.thread_time() < ends:
        sum(range(300))


def on_the_gpu(seconds):
    ctypes.CDLL("libcuda.so.1").standinLaunch(None, ctypes.c_double(seconds), 1)


def trainer(device="cpu", group=None):
    """Returns a function that takes one step of DDP, and gives the loss."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        loss = model(torch.ones(4, 32, device=device)).sum()
        loss.backward()
        optimizer.step()
        return loss

    return step


@job("gloo", 4, late=(3,))
def far_from_the_store(rank):
    near, far = socket.socketpair()

    def answer():
        while far.recv(1):
            time.sleep(0.2 if rank == 3 else 0.002)
            far.send(b"x")

    threading.Thread(target=answer, daemon=True).start()
    train = trainer()
    for _ in steps(rank):
        near.send(b"x")
        near.recv(1)  # late
        compute(0.01)
        train()


@job("gloo", 3, late=(1,))
def uploads_every_third_step(rank):
    train = trainer()
    for step in steps(rank):
        compute(0.01)
        train()
        if rank == 1 and step % 3 == 0:
            time.sleep(0.5)  # late


@job("gloo", 2, late=(1,))
def loader_decodes_larger_files(rank):
    class Files(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                compute(0.08 if rank else 0.001)
                yield 0

    train, batches = trainer(), iter(torch.utils.data.DataLoader(Files(), num_workers=1))
    for _ in steps(rank):
        next(batches)  # late
        compute(0.01)
        train()


@job("gloo", 4, late=(2,))
def delay_passes_through_two_groups(rank):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    train = trainer(group=pairs[2 + rank % 2])
    for _ in steps(rank):
        time.sleep(0.25 if rank == 2 else 0)  # late
        compute(0.005)
        dist.all_reduce(torch.ones(8), group=pairs[rank // 2])
        train()


@job("gloo", 3)
def longest_sequence_moves_around(rank):
    train, dice = trainer(), random.Random(7)
    for _ in steps(rank):
        compute(0.05 if dice.randrange(3) == rank else 0.01)
        train()


@job("gloo", 3)
def pipeline_with_a_heavy_last_stage(rank):
    def stage(tensor):
        if rank > 0:
            dist.irecv(tensor, rank - 1).wait()
        compute(0.06 if rank == 2 else 0.005)
        if rank < 2:
            dist.isend(tensor, rank + 1).wait()

    for _ in steps(rank):
        stage(torch.ones(64))
        dist.all_reduce(torch.ones(1))


@job("gloo", 2)
def rank_0_logs(rank):
    train = trainer()
    for step in steps(rank):
        compute(0.03)
        train()
        if rank == 0 and step % 2 == 0:
            compute(0.012)


@job("nccl", 3, late=(0,))
def tokenizes_on_the_cpu(rank):
    train = trainer("cuda")
    for _ in steps(rank):
        ends = time.thread_time() + (0 if rank else 0.2)
        while time.thread_time() < ends:  # late
            pass  # late
        on_the_gpu(0.08)
        train().item()


@job("nccl", 4, late=(1, 3))
def two_ranks_share_a_slow_disk(rank):
    train = trainer("cuda")
    for _ in steps(rank):
        time.sleep(0.3 if rank % 2 else 0.002)  # late
        on_the_gpu(0.1)
        train().item()


@job("nccl", 2, late=(1,))
def never_reads_its_loss(rank):
    train = trainer("cuda")
    for _ in steps(rank):
        time.sleep(0.3 if rank else 0.05)  # late
        on_the_gpu(0.1)
        train()


@job("nccl", 2)
def late_cpu_behind_a_busy_gpu(rank):
    train = trainer("cuda")
    for _ in steps(rank):
        on_the_gpu(0.3)
        time.sleep(0.12 if rank else 0)
        train().item()


@job("nccl", 3)
def slow_gpu_that_cannot_be_seen(rank):
    train = trainer("cuda")
    for _ in steps(rank):
        on_the_gpu(0.3 if rank == 1 else 0.1)
        train().item()


def run(name):
    """The ranks are forked, so that they share one import of torch."""
    backend, size, _ = WANTED[name]
    for rank in range(size):
        if not os.fork():
            if backend == "nccl":
                torch.cuda.set_device(rank)
            dist.init_process_group(backend, f"file://{Path('store').absolute()}", rank=rank, world_size=size)
            globals()[name](rank)
    os.wait()


if __name__ == "__main__":
    import torch
    import torch._dynamo  # an optimizer would import it in each rank
    import torch.distributed as dist

    run(sys.argv[1])
