"""Ranks on gloo that a value has parted, and a twin in which it is the same on all of them."""

from scenario import forked_ranks, main, ready, scenario


def train(files):
    """Each of three ranks takes every third file, and makes a batch of each."""
    rank = forked_ranks(3, "gloo")
    import torch
    import torch.distributed as dist

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    loader = torch.utils.data.DataLoader(torch.randn(4 * len(range(rank, files, 3)), 8), batch_size=4)
    ready()
    while True:
        for batch in loader:
            model(batch).sum().backward()  # here
        dist.barrier()


@scenario(
    cause="rank_mismatch",
    rank=0,
    ready=3,
    torch=True,
    says="`loader` has 11 batches on rank 0, and 10 on ranks 1-2",
)
def one_rank_has_a_batch_more():
    train(files=31)


@scenario("progressing", ready=3, torch=True)
def all_ranks_have_as_many_batches():
    train(files=30)


if __name__ == "__main__":
    main(globals())
