"""How often the report of a mismatch shows the value that parted the ranks, and what reading the variables costs.

python -m tests.benchmarks.differences [--blind] [--keep FOLDER] [JOB...]

The jobs are in mismatched/. Each one's wanted value and ranks were written down before it was first run. Those on NCCL
need TEST_CUDA_PYTHON. All run in a network of their own, which needs root.
"""

import argparse
import gc
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from hangdoctor.observe.probe.rank_variables import read_ranks
from tests.benchmarks.measuring import scratch_lab
from tests.support import cuda_torch
from tests.support.harness import build_standin, wait_for

FOLDER = Path(__file__).with_name("mismatched")
ROUNDS = 5


class Wanted(NamedTuple):
    size: int
    text: str
    """A pattern for one of the rows `Differs`."""
    ranks: tuple[int, ...]
    """Those that may be blamed. Where two ranks differ only in their data, neither is the odd one."""


WANTED = {
    "accumulation_from_memory": Wanted(3, r"accumulate'\]` is 4 on rank 2, and 2 on ranks 0-1", (2,)),
    "swallowed_error": Wanted(3, r"`corrupt` is 1 on rank 1, and 0 on ranks 0,2", (1,)),
    "early_stopping": Wanted(4, r"bad_epochs` is 2 on rank 3, and 0 on ranks 0-2", (3,)),
    "resumed_elsewhere": Wanted(3, r"start_step` is 190 on rank 1, and 200 on ranks 0,2", (1,)),
    "debug_variable": Wanted(2, r"`CHECK_GRADIENTS` is (True on rank 1|False on rank 0)", (1,)),
    "filtered_dataset": Wanted(2, r"samples` has (40 items on rank 0|26 items on rank 1)", (0, 1)),
    "token_budget": Wanted(3, r"`tokens_seen` is 5070 on rank 0", (0,)),
    "replay_buffer": Wanted(3, r"memory` has 75 items on rank 2, and 45 on ranks 0-1", (2,)),
    "no_boxes": Wanted(3, r"boxes'\]` has shape \[0, 4\] on rank 1", (1,)),
    "lightning_callback": Wanted(2, r"interval` is (5 on rank 1|50 on rank 0)", (1,)),
    "lightning_shards": Wanted(2, r"(shards|max_batches)` \D*((3|12)\D* 0|(2|8)\D* 1),", (0, 1)),
    "trainer_callback": Wanted(2, r"preempted` is (True on rank 1|False on rank 0)", (1,)),
    "nccl_log_interval": Wanted(3, r"log_interval` is 10 on rank 2, and 20 on ranks 0-1", (2,)),
    "nccl_validation_batches": Wanted(3, r"(held_out|batches)` has 4 items on rank 2, and 5 on ranks 0-1", (2,)),
    "nccl_metric_keys": Wanted(2, r"sums` has (2 items on rank 0|1 item on rank 1)", (0,)),
}
# Written by a model that had not read the comparison's code.
BLIND = {
    "resume_step": Wanted(3, r"`start_step` is 30 on rank 1, and 20 on ranks 0,2", (1,)),
    "stopping_callback": Wanted(3, r"should_stop` is True on rank 2", (2,)),
    "nan_skip": Wanted(3, r"skipped'\]` is 1 on rank 1", (1,)),
    "oom_skip": Wanted(3, r"num_ooms` is 1 on rank 0", (0,)),
    "accumulation": Wanted(3, r"grad_accum_steps` is 4 on rank 2", (2,)),
    "token_batches": Wanted(2, r"(batches|loader)` has (6 \w+ on rank 0|10 \w+ on rank 1)", (0, 1)),
    "timed_save": Wanted(3, r"`elapsed` is 18[\d.]+ on rank 0", (0,)),
    "metric_keys": Wanted(3, r"`metrics` has 4 items on rank 1", (1,)),
    "gather_shapes": Wanted(3, r"`logits` has shape \[7, 5\] on rank 2", (2,)),
    "closure_hook": Wanted(3, r"interval` is 5 on rank 1, and 20 on ranks 0,2", (1,)),
    "streamed_shards": Wanted(3, r"shards` has 2 items on rank 2", (2,)),
    "best_model": Wanted(3, r"results\['acc'\]` is 0.62 on rank 1", (1,)),
}


def cpu_ms(pids):
    """The CPU time of reading these processes, system calls and the parsing of their source included."""
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        list(read_ranks(pids, 100_000))
        times.append(1000 * (time.process_time() - began))
    return statistics.median(times)


def hung_verdict(lab, job):
    verdict = lab.attach(job, "--full")
    return verdict if verdict["state"] == "hung" else None


def measure(lab, name, python, keep):
    """Return whether the wanted value is shown, whether a wrong rank is named, and the milliseconds for each rank."""
    wanted = (WANTED | BLIND)[name]
    job = lab.start(*lab.own_network(), python, FOLDER / f"{name}.py", env={"HF_HUB_OFFLINE": "1"})
    lab.wait_until_ready(wanted.size, still=python == sys.executable)
    verdict = wait_for(lambda: hung_verdict(lab, job), lambda: f"{name} to hang:\n{lab.text()[-2000:]}")
    if keep:
        shutil.copy(lab.folder / verdict["bundle"], Path(keep, f"{name}.zip"))
    rows = [difference["text"] for difference in verdict["differences"]]
    place = next((place for place, row in enumerate(rows, 1) if re.search(wanted.text, row)), None)
    blamed = verdict["culprit"]["rank"]
    ranks = [int(pid) for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()]
    each_ms = cpu_ms(ranks) / len(ranks)
    print(f"{name:26} {verdict['cause']} of rank {blamed}, row {place} of {len(rows)}, {each_ms:4.1f} ms a rank")
    print("".join(f"    {row}\n" for row in rows), end="", flush=True)
    return place is not None, blamed is not None and blamed not in wanted.ranks, each_ms


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB")
    parser.add_argument("--blind", action="store_true", help="run the second batch")
    parser.add_argument("--keep", metavar="FOLDER", help="where to keep the full bundles")
    arguments, results = parser.parse_args(), []
    gc.freeze()  # as a probe's process does
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or (BLIND if arguments.blind else WANTED):
            with scratch_lab() as lab:
                if on_nccl := name.startswith("nccl_"):
                    cuda_torch.equip(lab, cuda_torch.build_once(Path(folder)), build_standin(Path(folder)))
                results.append(measure(lab, name, cuda_torch.PYTHON if on_nccl else sys.executable, arguments.keep))
    shown, wrong, times = zip(*results, strict=True)
    print(f"shown in {sum(shown)} of {len(results)}; a wrong rank in {sum(wrong)}; ", end="")
    print(f"{statistics.median(times):.1f} ms a rank at the median, and {max(times):.1f} at most")


if __name__ == "__main__":
    main()
