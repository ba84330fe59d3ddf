"""Handovers to an event loop and locks behind wrappers, on each CPython. The job says what the capture must show."""

import json

import pytest

import hangdoctor
from hangdoctor.model import Handover
from tests.support import needs
from tests.support.pythons import VERSIONS, find_python

LIBRARY = """
import asyncio, threading

tasks = {}

async def stall(name):
    tasks[name] = asyncio.current_task()
    await asyncio.Event().wait()

def by_argument(loop):
    async def run(done):
        await stall("by_argument")
        done.set()
    done = threading.Event()
    asyncio.run_coroutine_threadsafe(run(done), loop)
    done.wait()

def by_callback(loop):
    done = threading.Event()
    loop.call_soon_threadsafe(lambda: loop.create_task(stall("by_callback")).add_done_callback(lambda _: done.set()))
    done.wait()

def by_future(loop):
    asyncio.run_coroutine_threadsafe(stall("by_future"), loop).result()

def only_tested(loop):
    async def run(done):
        await stall("only_tested")
        return done.is_set()
    done = threading.Event()
    asyncio.run_coroutine_threadsafe(run(done), loop)
    done.wait()

def queued(loop):
    done = threading.Event()
    loop.call_soon_threadsafe(done.set)
    done.wait()
"""

PROGRAM = """
import asyncio, json, sys, threading, time
sys.path.insert(0, "site-packages")
import courier

class Guard:
    __slots__ = ("lock",)
    def __init__(self): self.lock = threading.Lock()
    def acquire(self): self.lock.acquire()
    def release(self): self.lock.release()
    def __enter__(self): self.acquire()
    def __exit__(self, *_): self.release()

class Nested(Guard):
    def __init__(self): self.lock = Guard()

class Readers(Guard):
    def __enter__(self): self.acquire(); self.release()
    __exit__ = lambda self, *_: self.__enter__()

class Client(Guard):
    def __enter__(self): pass
    def __exit__(self, *_): pass

def start(name, target, *arguments):
    thread = threading.Thread(target=target, args=arguments, name=name)
    thread.start()
    return thread

def wait(wrapper):
    start("by_generator", wrapper.acquire)
    open("ready.0", "w").close()
    runner.join()

def scan(lock):
    with lock:
        yield

async def keep(lock):
    with lock:
        await courier.stall("keep")

by_task, by_generator = Guard(), Guard()
loop = asyncio.new_event_loop()
keeper = loop.create_task(keep(by_task))
runner = start("loop", loop.run_forever)
for call in (courier.by_argument, courier.by_callback, courier.by_future, courier.only_tested):
    start(call.__name__, call, loop)
start("queued", courier.queued, asyncio.new_event_loop())
while len(courier.tasks) < 5:
    time.sleep(0.01)
with open("truth.json", "w") as file:
    json.dump(dict(loop=runner.native_id, tasks={name: id(task) for name, task in courier.tasks.items()}), file)
with_lock, nested, readers, client = Guard(), Nested(), Readers(), Client()
with with_lock, nested, readers, client:
    readers.acquire(), client.acquire()
    for wrapper in (with_lock, nested, readers, client):
        start(type(wrapper).__name__, wrapper.acquire)
    start("by_task", by_task.acquire)
    (lambda: [wait(by_generator) for _ in scan(by_generator)])()
"""


@pytest.mark.parametrize("version", VERSIONS)
@needs.other_pythons
def test_each_wait_is_read_as_the_job_made_it(lab, version):
    (lab.folder / "site-packages").mkdir()
    (lab.folder / "site-packages/courier.py").write_text(LIBRARY)
    job = lab.program(PROGRAM, find_python(version))
    lab.wait_until_still()
    (snapshot,) = hangdoctor.load(lab.folder / lab.attach(job, "--full", window=0)["bundle"]).snapshots
    truth = json.loads(lab.text("truth.json"))
    samples = {thread.name: thread.samples[0] for thread in snapshot.processes[0].threads}

    expected = {name: Handover(truth["loop"], task) for name, task in truth["tasks"].items() if name.startswith("by_")}
    handovers = {name: sample.handover for name, sample in samples.items() if sample.handover}
    assert handovers == expected | {"queued": Handover()}
    holders = {name: samples[name].lock.holder for name in ("Guard", "Nested", "Readers", "Client")}
    assert holders == {"Guard": job.pid, "Nested": job.pid, "Readers": None, "Client": None}
    assert samples["by_task"].lock.holder_task == truth["tasks"]["keep"]
    assert (samples["by_generator"].lock.holder, samples["by_generator"].lock.in_generator) == (job.pid, True)
