"""torch: DataLoaders, and ranks that talk through gloo."""

import os
import queue
import signal
import socket
import sys
import time
from pathlib import Path

from scenario import compute, forked_ranks, free_port, launch, main, ready, scenario, store


def join(size):
    rank = launch(size)
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return rank, dist


def ones():
    import torch

    return torch.ones(4)


class Records:
    """Record 5 goes wrong."""

    def __init__(self, fault=None, *arguments):
        self.fault, self.arguments = fault, arguments

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.fault(*self.arguments) if self.fault and index == 5 else ones()


def fetch(port):
    with socket.create_connection(("127.0.0.1", port)) as server:
        ready()
        return server.recv(1)  # here


def train(records, workers=1):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for step, batch in enumerate(torch.utils.data.DataLoader(records, num_workers=workers)):
        if step == 4:
            ready()
        model(batch).sum().backward()


def under_torchrun(size):
    if "RANK" not in os.environ:
        options = ["--nproc-per-node", str(size), "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, *sys.argv])


def loader_of_one_rank(stuck, workers):
    rank, _ = join(0)
    train(Records(fetch, store()) if rank == stuck else Records(), workers)


@scenario(cause="socket_wait", waits_in="collective", rank=1, ready=3, says="step 5")
def torchrun_worker_on_a_socket():
    under_torchrun(2)
    loader_of_one_rank(1, 2)


def eight_ranks():
    """The benchmarks' hung job: 25 processes."""
    under_torchrun(8)
    loader_of_one_rank(5, 2)


def eight_healthy_ranks():
    under_torchrun(8)
    rank, _ = join(0)
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for step, batch in enumerate(torch.utils.data.DataLoader(Records(), num_workers=2)):
        model(batch).sum().backward()
        if step == 4:
            ready()
        if rank == 0 and step % 10 == 0:
            print("step", step, time.time(), flush=True)


def second_node_is_stuck():
    loader_of_one_rank(1, 1)


def healthy_on_two_nodes():
    join(0)
    train(Records(), 0)


@scenario(cause="rank_mismatch", waits_in="collective", rank=1, ready=2)
def barrier_on_one_of_two():
    rank, dist = join(2)
    ready()
    if rank == 1:
        dist.barrier()  # here
    dist.broadcast(ones(), 1)


@scenario(cause="rank_exited", rank=1, ready=2, no_line="its main code has ended")
def rank_leaves_a_thread_that_counts():
    from scenario import thread

    def note_life():
        for count in range(10**9):
            Path("alive").write_text(str(count))
            time.sleep(0.1)

    rank, dist = join(2)
    ready()
    if rank == 1:
        thread(note_life, daemon=False)
        return
    dist.barrier()


@scenario("progressing", ready=2)
def rank_leaves_its_work_to_a_thread():
    from scenario import thread

    rank, dist = join(2)
    ready()
    if rank == 1:
        thread(lambda: (compute(1e6), dist.barrier()), daemon=False)
        return
    dist.barrier()


@scenario(cause="rank_exited", rank=1, ready=2, no_line="the rank has left the job's code")
def rank_leaves_early():
    from scenario import thread

    rank, dist = join(2)
    ready()
    if rank == 1:
        thread(queue.Queue().get, daemon=False)
        return
    dist.barrier()


@scenario(cause="rendezvous", rank=2, ready=3, says="rank 2 looks for the process group at")
def one_rank_at_the_wrong_port():
    rank = launch(3)
    import torch.distributed as dist

    if rank == 2:
        os.environ["MASTER_PORT"] = str(free_port())
    ready()
    dist.init_process_group("gloo")  # here


def spawned(index, port):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=index, world_size=2)
    ready()
    while index == 1 and not os.path.exists("checkpoint"):  # here
        time.sleep(0.2)  # here
    dist.barrier()


@scenario(cause="sleeping", waits_in="collective", rank=1, ready=2)
def spawned_rank_polls():
    import torch

    torch.multiprocessing.spawn(spawned, (free_port(),), nprocs=2)


@scenario("progressing", ready=2)
def one_rank_evaluates():
    rank, dist = join(2)
    ready()
    if rank == 0:
        compute(1e6)
    dist.barrier()


@scenario(["progressing", "slow"], ready=2)
def pipeline_with_no_counter():
    rank, dist = join(2)
    ready()
    while True:
        time.sleep(0 if rank else 0.1)
        dist.recv(ones(), 0) if rank else dist.send(ones(), 1)


@scenario("idle", ready=2)
def ranks_wait_for_a_request():
    rank, dist = join(2)
    ready()
    if rank == 0:
        socket.create_server(("127.0.0.1", 0)).accept()
    dist.broadcast(ones(), 0)


def load(records, **options):
    import torch

    for batch in torch.utils.data.DataLoader(records, num_workers=2, **options):  # here
        pass


def stop():
    ready()
    os.kill(os.getpid(), signal.SIGSTOP)  # here


def unpicklable():
    ready()
    return lambda: None


@scenario(cause="stopped", waits_in="dataloader")
def loader_worker_stopped():
    load(Records(stop))


@scenario(cause="queue_starved", waits_in="dataloader", says="pickle")
def batch_that_cannot_be_sent():
    load(Records(unpicklable), batch_size=None)


def two_groups(late):
    """Rank 0 starts a call in each group, and rank 1 the same in the other order. Rank 2 belongs to the second."""
    import torch.distributed as dist

    rank = forked_ranks(3, "gloo")
    groups = [dist.new_group([0, 1], group_desc="pair"), dist.group.WORLD]
    ready()
    for _step in range(10**6 if rank == 2 and late else 0):
        compute(0.01)
    calls = []
    for group in [groups, groups[::-1], groups[1:]][rank]:
        calls.append(dist.all_reduce(ones(), group=group, async_op=late))  # here
    while not all(call.is_completed() for call in calls):
        time.sleep(0.05)


@scenario(cause="rank_mismatch", waits_in="collective", rank=0, ready=3, says="collective 1 of group pair, pending")
def groups_in_opposite_orders():
    two_groups(late=False)


@scenario(cause="rank_mismatch", waits_in="collective", rank=1, ready=3, spins=True)
def polls_for_a_call_that_differs():
    import torch.distributed as dist

    rank = forked_ranks(3, "gloo")
    work = dist.barrier(async_op=True) if rank == 1 else dist.all_reduce(ones(), async_op=True)  # here
    ready()
    while not work.is_completed():
        time.sleep(0.05)


@scenario("progressing", ready=3)
def asynchronous_calls_in_opposite_orders():
    two_groups(late=True)


class SlowRecords(Records):
    def __getitem__(self, index):
        with socket.create_connection(("127.0.0.1", *self.arguments)) as server:
            server.sendall(b"?")
            ready()
            server.recv(64)
        return ones()


def loader_on_a_slow_server():
    """Each of rank 1's records takes 15 s."""
    under_torchrun(2)
    rank, _ = join(0)
    train(SlowRecords(None, store(1, 15)) if rank == 1 else Records())


if __name__ == "__main__":
    main(globals())
