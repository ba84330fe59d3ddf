import torch.distributed as dist


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def synchronize():
    if dist.get_world_size() > 1:
        dist.barrier()
