"""A link between two of gloo's ranks that drops every packet."""

import direct_nccl
from scenario import forked_ranks, main, ready, scenario


@scenario(
    cause="transport", waits_in="collective", rank=0, says="retransmissions", ready=2, torch=True, flags=["--window", 3]
)
def dead_link():
    import torch
    import torch.distributed as dist

    rank = forked_ranks(2, "gloo")
    weights = torch.ones(1 << 20)
    dist.broadcast(weights, 0)
    direct_nccl.meet("warm", rank, 2)
    if rank == 1:
        direct_nccl.cut_incoming_data()
    direct_nccl.meet("cut", rank, 2)
    ready()
    dist.broadcast(weights, 0)  # here


if __name__ == "__main__":
    main(globals())
