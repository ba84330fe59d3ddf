"""Real workers are called by the name or number that their library gave them."""

import pytest

from tests.support import needs

JOB = """
import concurrent.futures, multiprocessing, threading

def stall(item):
    lock = threading.Lock()
    with lock:
        open("ready.0", "w").close()
        lock.acquire()

if __name__ == "__main__":
    {start}
"""
LOADER = """import torch.utils.data as data
    class Items(data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, item): return stall(item) if item else 0
    list(data.DataLoader(Items(), num_workers=2, multiprocessing_context="fork"))"""
NAMED = "child = multiprocessing.Process(target=stall, args=[0], name='writer'); child.start(); child.join()"


@pytest.mark.parametrize(
    ("start", "called"),
    [
        pytest.param("multiprocessing.get_context('spawn').Pool(1).map(stall, [0])", "pool worker 1 (pid ", id="pool"),
        pytest.param(NAMED, "process writer (pid ", id="named"),
        pytest.param(LOADER, "DataLoader worker 1 ", id="loader", marks=needs.torch),
    ],
)
def test_the_summary_names_the_worker(lab, start, called):
    job = lab.script(JOB.format(start=start))
    assert lab.attach(job)["summary"].startswith(called)
