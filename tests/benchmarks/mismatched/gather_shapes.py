"""Predictions are gathered without padding, and rank 2's last batch is shorter."""

import torch
import torch.distributed as dist
from common import ready, start


def concat_all_gather(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return torch.cat(gathered)


@torch.no_grad()
def predict(model, features, batch_size):
    outputs = []
    for inputs in features.split(batch_size):
        logits = model(inputs)
        if logits.shape[0] == batch_size:
            outputs.append(concat_all_gather(logits))
    dist.barrier()
    return outputs


start(3)
ready()
everything = torch.randn(95, 8)
predict(torch.nn.Linear(8, 5), everything[dist.get_rank() :: 3], batch_size=8)
