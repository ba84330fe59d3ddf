"""Rank 1's disk holds a newer checkpoint, so it resumes later and runs out of steps first."""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import ready, start
from torch.nn.parallel import DistributedDataParallel


def latest_checkpoint(folder):
    newest = max(Path(folder).glob("step_*.json"))
    return json.loads(newest.read_text())


def train(args, model, optimizer, start_step):
    started = time.time()
    for step in range(start_step, args.max_steps):
        loss = model(torch.randn(args.batch_size, 8)).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.log_every == 0:
            print(step, loss.item(), time.time() - started)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--max-steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--output-dir", default="checkpoints")
    args = parser.parse_args([])
    start(3)
    ready()
    args.rank = dist.get_rank()
    args.seed = 1234 + args.rank
    torch.manual_seed(args.seed)
    args.output_dir += f"-host{args.rank}"
    Path(args.output_dir).mkdir()
    on_disk = [20, 30, 20][args.rank]
    Path(args.output_dir, f"step_{on_disk}.json").write_text(json.dumps({"step": on_disk}))

    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint = latest_checkpoint(args.output_dir)
    start_step = checkpoint["step"]
    train(args, model, optimizer, start_step)
    dist.barrier()


main()
