"""A probe whose module takes long to import: by computing, as under emulation, or asleep, as on a hung mount."""

import os
import subprocess
import time

from hangdoctor.system.child_main import Operation
from hangdoctor.system.libc import die_with_parent

while time.process_time() < float(os.environ.get("START_COMPUTES_S", 0)):
    pass
time.sleep(float(os.environ.get("START_SLEEPS_S", 0)))


def probe():
    yield Operation("answering", 100)
    yield "answered"


def _apart():
    os.setpgrp()
    die_with_parent()


def computes(cpu_s, rivals):
    """Use so much CPU time in one operation, on one core that some spinning children share."""
    yield Operation("starting its rivals", 100)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    spin = ["sh", "-c", "while :; do :; done"]
    children = [subprocess.Popen(spin, preexec_fn=_apart) for _ in range(rivals)]
    yield Operation("computing")
    until = time.process_time() + cpu_s
    while time.process_time() < until:
        pass
    yield Operation("ending its rivals", 100)
    for child in children:
        child.kill()
    yield "answered"
