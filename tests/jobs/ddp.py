"""torch's real NCCL backend, on the stand-in in tests/standin/torch. No stack shows a collective."""

import itertools

from scenario import forked_ranks, main, ready, scenario


def join(size):
    import torch

    rank = forked_ranks(size, "nccl")
    torch.cuda.set_device(rank)
    return rank, torch, torch.distributed


def validate(torch, dist):
    error = torch.zeros(1024, device="cuda")
    parts = [torch.empty_like(error) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, error)  # here
    return error.sum().item()


@scenario(cause="rank_mismatch", waits_in="collective", rank=0, ready=3, spins=True, says="under `if rank == 0 and")
def one_rank_validates():
    rank, torch, dist = join(3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    for step in itertools.count():
        if rank == 0 and step == 4:
            ready()
            validate(torch, dist)
        loss = model(torch.ones(8, 512, device="cuda")).sum()
        loss.backward()
        if step == 4:
            ready()
        loss.item()


@scenario("progressing", ready=2, flags=["--window", 3])
def one_long_wait_for_many_collectives():
    """The same line, cold GPUs and pending records of different sizes, all through the window."""
    rank, torch, dist = join(2)
    mine = torch.ones(8, device="cuda")
    dist.all_reduce(mine)
    for _ in range(150):
        torch.cuda._sleep(4 * 10**8)
        dist.gather(mine, [mine.clone(), mine.clone()] if rank == 0 else None)
    ready()
    mine.sum().item()


if __name__ == "__main__":
    main(globals())
