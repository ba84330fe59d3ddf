"""What it costs to read a rank's records: a full ring over three groups, in a world of 16,384.

The world and its two large subgroups use torch's `fake` backend, so that one process can be a rank of it. The CUDA
wheel is measured if TEST_CUDA_PYTHON names it.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe import sampling
from hangdoctor.observe.probe.messages import COLLECTIVES, COMMUNICATORS, LOCKS, NATIVE, PYTHON, Request
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation
from tests.benchmarks.measuring import scratch_lab
from tests.support import cuda_torch
from tests.support.harness import build_standin

ROUNDS = 15
WORLD = 16_384
JOB = """
import sys, time, torch, torch.distributed as dist
from torch.testing._internal.distributed import fake_pg

backend, device, world = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("fake", rank=5, world_size=world, store=dist.HashStore())
dist.new_group(list(range(5, world, 8)))
dist.new_group(list(range(world)))
groups = [dist.new_group([5], backend=backend) for _ in range(3)]


def step(depth, number):
    if depth:
        return step(depth - 1, number)
    dist.all_reduce(torch.ones(number + 1, device=device), group=groups[number % 3])


for number in range(2100):
    step(40, number)
if device == "cuda":
    torch.cuda.synchronize()
    time.sleep(1)  # the watchdog retires them
open("ready.0", "w").close()
time.sleep(1e6)
"""


def step_ms(member, number, slots):
    """The CPU time of the step, system calls included, and what it read."""
    request = Request(
        member, number, 0, True, frozenset({NATIVE, PYTHON, LOCKS, COMMUNICATORS}), None, b"", True, slots
    )
    for message in sampling.sample_process(request):
        if message == Operation(COLLECTIVES):
            began = time.process_time()
    return 1000 * (time.process_time() - began), message.fields["records"]


def measure(lab, python, *arguments):
    (lab.folder / "job.py").write_text(JOB)
    job = lab.start(python, "job.py", *arguments, WORLD)
    lab.wait_until_ready(still=False)
    member, rounds = Member(job.pid, procfs.stat(job.pid).started), []
    for _ in range(ROUNDS):
        sampling._probes.clear()
        first, records = step_ms(member, 0, {})
        sampling._probes.clear()
        rounds.append((first, step_ms(member, 0, records.slots)[0], step_ms(member, 1, records.slots)[0]))
    found = records.flight_record
    assert not records.gaps and found.rank == 5 and len(found.entries) == 18, records
    assert {each.members for each in found.process_groups} == {((0, WORLD, 1),), ((5, WORLD - 2, 8),), ((5, 6, 1),)}
    first, further, again = (statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"{arguments[0]:5} first rank {first:5.1f} ms   each further rank {further:5.1f} ms", end="")
    print(f"   a later sample with no change {again:4.1f} ms", flush=True)


def main():
    gc.freeze()  # as a probe's process does
    with scratch_lab() as lab:
        measure(lab, sys.executable, "gloo", "cpu")
    if reason := cuda_torch.missing():
        sys.exit(f"nccl: {reason}")
    with tempfile.TemporaryDirectory() as folder, scratch_lab() as lab:
        cuda_torch.equip(lab, cuda_torch.build_once(Path(folder)), build_standin(Path(folder)))
        measure(lab, cuda_torch.PYTHON, "nccl", "cuda")


if __name__ == "__main__":
    main()
