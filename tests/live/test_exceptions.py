"""The main thread's exception is read from each CPython, and told from one that was caught."""

import pytest

from hangdoctor.observe.cpython import exceptions, interpreter
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Maps, Memory
from hangdoctor.system import procfs
from tests.support import needs
from tests.support.harness import wait_for
from tests.support.pythons import VERSIONS, find_python

pytestmark = needs.other_pythons

# Each way of stopping runs in a child of its own, whose PID names the file that it leaves.
PROGRAM = """\
import atexit, os, signal, sys
def fail():
    raise KeyError("a patient's name")
def stop(*_):
    open(f"ready.{way}.{os.getpid()}", "w").close()
    signal.pause()
class Closing:
    __enter__, __exit__ = lambda self: None, stop
def in_finally():
    try: fail()
    finally: stop()
def in_exit():
    with Closing(): fail()
def in_except():
    try: fail()
    except KeyError: stop()
def as_an_argument():
    try: fail()
    except KeyError as error: stop(error)
def in_a_generator():
    try: fail()
    finally: list(stop() for _ in "x")
def after_except():
    try: fail()
    except KeyError as error: sys.last_value = error
    atexit.register(stop)
def exits():
    try: sys.exit(3)
    finally: stop()
def uncaught():
    atexit.register(stop)
    fail()
for way in sys.argv[1:]:
    if not os.fork():
        break
else:
    signal.pause()
globals()[way]()
"""
STAGES = {
    "in_finally": "unwinding",
    "in_exit": "unwinding",
    "in_a_generator": "unwinding",
    "in_except": "caught",
    "as_an_argument": "caught",
    "uncaught": "uncaught",
    "after_except": None,
    "exits": None,
}


def raised_in(pid):
    wait_for(lambda: procfs.stat(pid).state == "S", "it to pause")
    memory, maps = Memory(pid), Maps(procfs.read(f"/proc/{pid}/maps"))
    runtime = interpreter.find_runtime(memory, maps, procfs.link(f"/proc/{pid}/exe"))
    objects = Objects(memory, interpreter.layout_for(runtime, maps))
    (state,) = interpreter.thread_states(objects, runtime).values()
    return exceptions.raised_in_main(objects, runtime, state, interpreter.frames_of_thread(objects, state))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_exception_and_its_stage(lab, version):
    (lab.folder / "job.py").write_text(PROGRAM)
    lab.start(find_python(version), "job.py", *STAGES)
    lab.wait_until_ready(len(STAGES), still=False)
    names = (path.name.split(".") for path in lab.folder.glob("ready.*"))
    raised = {way: raised_in(int(pid)) for _, way, pid in names}
    assert {way: found and found.stage for way, found in raised.items()} == STAGES
    origins = {(found.exception, found.stack[0].function, found.stack[0].line) for found in raised.values() if found}
    assert origins == {("KeyError", "fail", 3)}
