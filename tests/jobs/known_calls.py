"""Two ranks that make known calls, leave some pending, and write torch's own dumps for a reader to be held to.

Each writes `gloo_RANK`, perhaps `nccl_RANK`, and its PID in `pid_RANK`. Rank 0's ring is small enough to wrap, and
rank 1's recorder is off.
"""

import os
import pickle
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from scenario import free_port, main, ready
from torch._C import _distributed_c10d as c10d

SIZE = 2
# A dump with stacks would otherwise import the compiler, which takes seconds (torch 2.13).
torch._inductor = None


def start(rank_main):
    """The ranks are forked before there is a group, so that torch is imported once."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for rank in range(SIZE):
        if not os.fork():
            Path(f"pid_{rank}").write_text(str(os.getpid()))
            size = "0" if rank else "24"
            os.environ.update(TORCH_FR_BUFFER_SIZE=size, TORCH_NCCL_TRACE_BUFFER_SIZE=size)
            rank_main(rank)
            os._exit(0)
    os.wait()


def dump(rank, **pending):
    """Waits until only so many calls of each backend are left, since other threads retire those that end."""
    for backend, count in pending.items():
        trace = c10d._dump_nccl_trace if backend == "nccl" else getattr(c10d, "_dump_fr_trace", None)
        while trace:
            Path(f"{backend}_{rank}").write_bytes(data := trace())
            entries = pickle.loads(data).get("entries", [])
            calls = {(each["pg_id"], each["collective_seq_id"], each["p2p_seq_id"]): each for each in entries}
            if sum(not each["retired"] for each in calls.values()) <= count:
                break
            time.sleep(0.02)


def stay():
    """Returns when the test says so."""
    if not os.fork():
        # As a loader's worker does, it keeps a copy of the groups and starts a thread.
        threading.Thread(target=time.sleep, args=[1e6]).start()
        ready()
        time.sleep(1e6)
    while not os.path.exists("go"):
        time.sleep(0.1)


def gloo_calls(rank):
    dist.init_process_group("gloo", rank=rank, world_size=SIZE)
    for _ in range(30):
        dist.all_reduce(torch.ones(99))
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore("store", SIZE)
    dist.init_process_group("gloo", rank=rank, world_size=SIZE, store=store, timeout=timedelta(seconds=900))
    pair = dist.new_group([0, 1], group_desc="pair", use_local_synchronization=True)
    dist.new_group([1], group_desc="unused")
    for step in range(3):
        dist.all_reduce(torch.ones(step + 1, 2, dtype=torch.bfloat16))
    dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(3), group=pair)
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    if rank == 0:
        dist.all_reduce(torch.ones(5, dtype=torch.int64), group=pair, async_op=True)  # here
    dump(rank, gloo=1 - rank)
    stay()
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    ready()
    while not os.path.exists("race"):
        time.sleep(0.1)
    if rank == 1:
        dist.all_reduce(torch.ones(5, dtype=torch.int64), group=pair)
    ready()
    while True:
        dist.all_reduce(torch.ones(1))


def exchange(rank, size):
    operations = [dist.P2POp(call, torch.ones(size, device="cuda"), 1 - rank) for call in (dist.isend, dist.irecv)]
    return dist.batch_isend_irecv(operations)


def nccl_calls(rank):
    def ones(*shape):
        return torch.ones(shape, device="cuda")

    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", rank=rank, world_size=SIZE)
    pair = dist.new_group([0, 1], backend="nccl", group_desc="pair")
    if hasattr(dist.distributed_c10d, "_create_nccl2_process_group"):
        second = dist.new_group(backend="nccl2", group_desc="second")
        hook = c10d.FlightRecorderHook.attach(second)
        dist.all_reduce(ones(2), group=second)
    dist.all_reduce(torch.ones(3))
    for step in range(30):
        dist.all_reduce(ones(step + 1))
    exchange(rank, 5)
    with dist._coalescing_manager(device=torch.device("cuda", rank)):
        dist.broadcast(ones(8), 0)
        dist.broadcast(ones(9), 1)
    dist.all_gather([ones(1), ones(2)], ones(1 + rank))
    (dist.recv if rank else dist.send)(ones(4), 1 - rank)
    dist.all_reduce(ones(2, 3), group=pair)
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(ones(7), group=pair, async_op=True)  # here
        exchange(rank, 6)
    dump(rank, gloo=0, nccl=2 - 2 * rank)
    stay()


def gloo():
    start(gloo_calls)


def nccl():
    start(nccl_calls)


if __name__ == "__main__":
    main(globals())
