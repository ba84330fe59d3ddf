"""A probe whose module takes long to import: by computing, as under emulation, or asleep, as on a hung mount."""

import os
import time

from hangdoctor.system.child_main import Operation

while time.process_time() < float(os.environ.get("START_COMPUTES_S", 0)):
    pass
time.sleep(float(os.environ.get("START_SLEEPS_S", 0)))


def probe():
    yield Operation("answering", 100)
    yield "answered"
