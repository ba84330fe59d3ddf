"""A worker's name and number, from the frames in which its library started it."""

import contextlib

from msgspec.structs import replace

from hangdoctor.knowledge.frames import worker_rows
from hangdoctor.observe.cpython.interpreter import PythonFrame, variable
from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.observe.probe.process import ProcessProbe

_LONGEST_NAME = 100


def _follow(objects: Objects, frame: PythonFrame, path: str) -> int:
    """Return the object at a dotted path that begins with a variable of the frame, or 0."""
    name, _, attributes = path.partition(".")
    address = objects.unboxed(variable(objects, frame, name))
    return (objects.follow(address, attributes) or 0) if attributes else address


def read_name(probe: ProcessProbe, python: Python) -> None:
    """Store the name and number. A forked child keeps its parent's frames, so the innermost frame counts."""
    if probe.is_unchanged:
        return
    objects, process = python.objects, probe.process
    for frame in python.frames.get(probe.pid, ()):
        for row in worker_rows(frame.file, frame.function):
            with contextlib.suppress(Unreadable):
                if row.name and (name := objects.text(_follow(objects, frame, row.name))):
                    process = replace(process, worker_name=name[:_LONGEST_NAME], worker_number=None)
                if row.number and isinstance(number := objects.number(_follow(objects, frame, row.number)), int):
                    process = replace(process, worker_number=number)
    probe.process = process
