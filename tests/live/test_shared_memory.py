"""Reading a loop's shared memory gives the job no page that it had not used, and still shows what changes there."""

import mmap
import re

import pytest

from tests.support import needs

OWN_SHM = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"]
BUFFERS = """
import ctypes, mmap, os, time
SIZE = 1 << 19

def file(name, flags=mmap.MAP_SHARED):
    fd = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 2 * SIZE)
    return mmap.mmap(fd, SIZE, flags, offset=SIZE)

def deleted(name):
    buffer = file(name)
    os.unlink(f"/dev/shm/{name}")
    return buffer

def closed(name):
    buffer = file(name)
    os.closerange(3, 100)
    return buffer

def private(name):
    return file(name, mmap.MAP_PRIVATE)

def memfd(name):
    os.ftruncate(fd := os.memfd_create(name), SIZE)
    return mmap.mmap(fd, SIZE)

def anonymous(name):
    return mmap.mmap(-1, SIZE)
"""
KINDS = "file", "deleted", "closed", "private", "memfd", "anonymous"
HOLDS = """
def main():
    slots = [{kind}(f"slot{{n}}") for n in range(8)]
    ready()
    while slots[0][0] == 0:
        time.sleep(0.05)
main()
"""
COUNTS = """
def main():
    cells = memoryview({kind}("cells"))[12_000:12_008].cast("q")
    ready()
    while cells[0] < 10**9:
        cells[0] += {step}
        time.sleep(0.05)
main()
"""


def mapped_kb(lab, job):
    return int(re.search(r"RssShmem:\s+(\d+)", lab.text(f"/proc/{job.pid}/status"))[1])


@needs.root
@pytest.mark.parametrize("kind", KINDS)
def test_unused_pages_stay_unused(lab, kind):
    job = lab.script(BUFFERS + HOLDS.format(kind=kind), before=OWN_SHM)
    assert lab.attach(job)["state"] == "hung"
    assert mapped_kb(lab, job) == mmap.PAGESIZE // 1024


@needs.root
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("step", "state"), [(1, "slow"), (0, "hung")])
def test_a_counter_in_shared_memory_is_still_read(lab, kind, step, state):
    job = lab.script(BUFFERS + COUNTS.format(kind=kind, step=step), before=OWN_SHM)
    assert lab.attach(job)["state"] == state
