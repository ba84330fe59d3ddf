"""The cost of many asyncio tasks: `python -m tests.benchmarks.tasks [COUNT]`. It fails if one reading takes 2 s."""

import os
import statistics
import sys
import time

import hangdoctor
from hangdoctor.observe.cpython.pyspy import find_py_spy
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe.messages import TASKS, Request, Update
from hangdoctor.observe.probe.sampling import sample_process
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation
from tests.benchmarks.measuring import median_s, scratch_lab
from tests.support.harness import HANGDOCTOR

TARGET_S = 2
# A ticker keeps the loop awake, so that no reading can be reused.
PROGRAM = """
import asyncio

async def take(slots, event):
    async with slots:
        await event.wait()

async def handle(slots, event):
    await take(slots, event)

async def tick():
    while True:
        await asyncio.sleep(0.05)

async def main():
    slots, event = asyncio.Semaphore({count} // 2), asyncio.Event()
    tasks = [asyncio.create_task(each) for each in (tick(), *(handle(slots, event) for _ in range({count} - 2)))]
    await asyncio.sleep(0)
    open("ready.0", "w").close()
    await asyncio.gather(*tasks)

asyncio.run(main())
"""


def reading_s(pid, number, count):
    """Of the step that reads the tasks, in one sample."""
    member = Member(pid, procfs.stat(pid).started)
    began = None
    for each in sample_process(Request(member, number, 0, True, frozenset(), find_py_spy(), os.urandom(16), True, {})):
        if each == Operation(TASKS):
            began = time.perf_counter()
        elif began and isinstance(each, Update):
            assert len(each.fields["tasks"]) == count
            return time.perf_counter() - began
    raise AssertionError("no tasks were read")


def main(count="10000"):
    with scratch_lab() as lab:
        job = lab.program(PROGRAM.format(count=count))
        once = statistics.median(reading_s(job.pid, number, int(count)) for number in range(5))
        whole = median_s(lab, [HANGDOCTOR, "attach", job.pid, "--window", 3, "-o", "bundle.zip"], runs=1)
        verdict = hangdoctor.diagnose(hangdoctor.load(lab.folder / "bundle.zip"))
        size = (lab.folder / "bundle.zip").stat().st_size
    print(f"{count} tasks: one reading {once:.2f} s, attach {whole:.1f} s, bundle {size / 1e6:.2f} MB")
    print(f"{verdict.state}, {verdict.cause}: {verdict.summary}")
    return int(once >= TARGET_S)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
