"""A unit test fails if it starts a process or imports torch."""

import gc
import os
import sys

import pytest

from hangdoctor.bundle import atomic_write

# The tests keep every recording in memory, and the collector would walk them all again and again.
gc.set_threshold(100_000)

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec", "os.system"}


@pytest.fixture(scope="package")
def refused():
    found, watching = [], True

    def refuse(event, arguments):
        if watching and (event in _STARTS or (event == "import" and arguments[0] == "torch")):
            found.append((event, arguments[:1]))
            raise RuntimeError(f"{event} in a unit test")

    sys.addaudithook(refuse)
    yield found
    watching = False  # a hook cannot be removed


@pytest.fixture(autouse=True)
def in_this_process(refused):
    """Also where the code under test catches the refusal."""
    refused.clear()
    yield
    assert not refused, "this test belongs in tests/live"


@pytest.fixture
def save_in_process(monkeypatch):
    """`save` writes through a child, which it can abandon on a stalled file system. Here it writes by itself."""

    def write(data, target, default_name):
        with open(path := os.path.join(target, default_name) if os.path.isdir(target) else target, "wb") as file:
            file.write(data)
        return path

    monkeypatch.setattr(atomic_write, "write", write)
