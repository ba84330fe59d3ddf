"""Ranks on gloo that advance, with and without one that is late in every step."""

import time

from scenario import forked_ranks, main, ready, scenario


def train(delay_s):
    import torch
    import torch.distributed as dist

    rank = forked_ranks(3, "gloo")
    for step in range(10**9):
        if rank == 1 and delay_s:
            time.sleep(delay_s)  # here
        for _ in range(20):
            torch.ones(64, 64).sum()
        dist.all_reduce(torch.ones(8))
        if step == 10:
            ready()


@scenario("slow", cause="sleeping", waits_in="collective", rank=1, ready=3, torch=True, says="rank 1 (late)")
def rank_waits_for_its_input():
    train(0.2)


@scenario("progressing", ready=3, torch=True)
def ranks_keep_pace():
    train(0)


if __name__ == "__main__":
    main(globals())
