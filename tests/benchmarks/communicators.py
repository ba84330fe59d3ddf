"""What it costs to read a rank's NCCL communicators: NVIDIA's libnccl (TEST_LIBNCCL) on the stand-in driver.

Each of three ranks has 8 communicators across a network, each with a call open, and 200 other threads.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe import messages, sampling
from hangdoctor.observe.recorder.options import Options
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation
from tests.benchmarks.measuring import scratch_lab
from tests.support import real_nccl
from tests.support.harness import JOBS

ROUNDS, COMMUNICATORS = 7, 8
JOB = f"""
import sys, time
sys.path.insert(0, {str(JOBS)!r})
import direct_nccl, scenario


def worker(rank, size):
    groups = [direct_nccl.Communicator(rank, size, f"group{{number}}") for number in range({COMMUNICATORS})]
    for _ in range(200):
        scenario.thread(time.sleep, 1e6)
    for group in groups:
        for _ in range(6 if rank < 2 else 5):
            group.all_gather(1 << 16)
    scenario.ready()
    time.sleep(1e6)


direct_nccl.launch(worker, own_node=True)
"""
_SKIPPED = frozenset({messages.PYTHON, messages.LOCKS})


def sample_ms(member, number, learnt):
    """Return the CPU time of this part of one sample, with its system calls, and the reading."""
    request = messages.Request(member, number, 0, True, _SKIPPED, None, b"", True, {}, learnt)
    updates = []
    for message in sampling.sample_process(request):
        if message == Operation(messages.COMMUNICATORS):
            began = time.process_time()
        elif isinstance(message, messages.Update):
            updates.append(message)
    return 1000 * (time.process_time() - began), messages.joined(updates)


def window_ms(pid, learnt):
    """Return the CPU time of the first sample and of all those of a default attach, and the last reading."""
    member = Member(pid, procfs.stat(pid).started)
    sampling._probes.clear()
    samples = [sample_ms(member, number, learnt) for number in range(len(Options().sample_times()))]
    return samples[0][0], sum(cost for cost, _ in samples), samples[-1][1]


def measure(first_pid, further_pid):
    rounds = []
    for _ in range(ROUNDS):
        *first, reading = window_ms(first_pid, {})
        *further, reading = window_ms(further_pid, reading.nccl.libraries)
        rounds.append((*first, *further))
    read = reading.sample.communicators
    assert len(read) == COMMUNICATORS and all(one.transfers for one in read) and not reading.nccl.gaps, reading.nccl
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"NCCL {reading.process.nccl}, {sum(len(one.transfers) for one in read)} open transfers")
    print("a host's first rank: {:5.1f} ms for one sample, {:5.1f} ms for a whole attach".format(*medians[:2]))
    print("each further rank:   {:5.1f} ms for one sample, {:5.1f} ms for a whole attach".format(*medians[2:]))


def main():
    if reason := real_nccl.missing():
        sys.exit(f"needs {reason}")
    gc.freeze()  # as a probe's process does
    with tempfile.TemporaryDirectory() as folder, scratch_lab() as lab:
        real_nccl.equip(lab, real_nccl.build_once(Path(folder)))
        (lab.folder / "job.py").write_text(JOB)
        options = real_nccl.options(lab)
        lab.start(*options["before"], options["python"], "job.py")
        lab.wait_until_ready(3, still=False)
        measure(int(lab.text("pid.0")), int(lab.text("pid.1")))


if __name__ == "__main__":
    main()
