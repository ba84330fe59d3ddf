"""asyncio's tasks on each CPython and loop. The job says where its tasks stand, and the capture must agree."""

import json
import sys

import pytest

import hangdoctor
from tests.support import needs, scenarios
from tests.support.pythons import VERSIONS, find_python

RUNTIMES = [*((version, "") for version in VERSIONS), ("own", "uvloop"), ("own", "python")]

PROGRAM = """
import asyncio, contextlib, json, os, socket, sys
if os.environ["LOOP"] == "python":
    asyncio.tasks.Task = asyncio.tasks._PyTask

async def sleeps():
    await asyncio.sleep(500)

async def items(event):
    yield await event.wait()

async def iterates(event):
    async for item in items(event):
        pass

@contextlib.asynccontextmanager
async def held(lock):
    async with lock:
        yield

async def holds(lock, queue):
    async with held(lock):
        await queue.get()

async def wants(lock):
    async with lock:
        pass

async def reads(reader):
    await reader.read(1)

async def fails(key):
    return {}[key]

async def main():
    lock, server = asyncio.Lock(), socket.create_server(("127.0.0.1", 0))
    reader, writer = await asyncio.open_connection(*server.getsockname())
    work = [sleeps(), iterates(asyncio.Event()), holds(lock, asyncio.Queue()), wants(lock), reads(reader)]
    tasks = [asyncio.create_task(each, name=each.__name__) for each in work]
    lost, seen = (asyncio.create_task(fails(1), name=name) for name in ("lost", "seen"))
    await asyncio.wait([lost, seen])
    seen.exception()
    places = {each.get_name(): each.get_coro().cr_frame.f_lineno for each in tasks}
    truth = dict(places=places, lock=id(lock), port=server.getsockname()[1], tasks=[id(each) for each in tasks])
    with open("truth.json", "w") as file:
        json.dump(truth, file)
    asyncio.get_running_loop().call_soon(lambda: open("ready.0", "w").close())
    await asyncio.gather(*tasks)

(__import__("uvloop") if os.environ["LOOP"] == "uvloop" else asyncio).run(main())
"""


def python_of(version):
    return sys.executable if version == "own" else find_python(version)


@pytest.mark.parametrize(("version", "loop"), RUNTIMES)
@needs.other_pythons
def test_tasks_are_read_as_the_job_sees_them(lab, version, loop):
    lab.env["LOOP"] = loop
    job = lab.program(PROGRAM, python_of(version))
    lab.wait_until_still()
    (snapshot,) = hangdoctor.load(lab.folder / lab.attach(job, "--full", window=0)["bundle"]).snapshots
    truth, tasks = json.loads(lab.text("truth.json")), {each.name: each for each in snapshot.processes[0].tasks}
    stacks = {name: snapshot.stacks[each.samples[0].stack] for name, each in tasks.items()}
    awaits = {name: each.samples[0].awaits for name, each in tasks.items()}

    assert tasks.keys() == {"Task-1", "lost", *truth["places"]}
    assert {name: stacks[name][-1].line for name in truth["places"]} == truth["places"]
    assert [frame.function for frame in stacks["iterates"]] == ["wait", "items", "iterates"]
    assert [name for name, each in tasks.items() if each.main] == ["Task-1"]
    assert sorted(awaits["Task-1"].tasks) == sorted(truth["tasks"])
    assert {name: each.holds for name, each in awaits.items() if each and each.holds} == {"holds": (truth["lock"],)}
    assert awaits["wants"].subject == truth["lock"]
    assert 0 < awaits["sleeps"].left_s < 500 and awaits["sleeps"].turn
    assert tasks["reads"].samples[0].file.socket.peer == f"127.0.0.1:{truth['port']}"
    assert tasks["lost"].failure == "KeyError"
    assert PROGRAM.split("\n")[stacks["lost"][0].line - 1].strip() == "return {}[key]"


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14", "3.15"])
@pytest.mark.parametrize("name", ["tasks.two_locks", "tasks.own_lock_again", "tasks.worker_died"])
@needs.other_pythons
def test_verdict_on_other_pythons(lab, version, name):
    verdict = lab.attach(scenarios.start(lab, name, python=find_python(version)), "--full")
    scenarios.check_verdict(name, hangdoctor.load(lab.folder / verdict["bundle"]), verdict)


def test_all_shows_tasks_with_like_ones_grouped(lab):
    job = scenarios.start(lab, "tasks.semaphore_is_leaked")
    shown = lab.run("attach", job.pid, "--window", 0, "--all").stdout
    assert "7 tasks: " in shown and "await slots.acquire()" in shown


def test_a_forked_child_does_not_own_its_parents_tasks(lab):
    job = scenarios.start(lab, "tasks.process_pool_computes")
    (snapshot,) = hangdoctor.load(lab.folder / lab.attach(job, window=0)["bundle"]).snapshots
    assert len(snapshot.processes) > 1
    assert [each.pid for each in snapshot.processes if each.tasks] == [job.pid]
