"""hangdoctor near a memory limit that it shares with the job."""

import subprocess
import sys

import pytest

import hangdoctor
from hangdoctor.errors import TargetError
from hangdoctor.observe.recorder import Options
from hangdoctor.phrases import MIB
from hangdoctor.system import memory_limit
from hangdoctor.watch.jobs.local_job import LocalJob

OFFERS = """
import os
from hangdoctor.system import memory_limit
memory_limit._be_killed_first()
os.system("cat /proc/self/oom_score_adj")
"""


def test_the_collectors_children_are_killed_first():
    assert subprocess.check_output([sys.executable, "-c", OFFERS], text=True) == "1000\n"


def test_neither_a_watchdog_nor_the_api_reads_a_nearly_full_container(lab, monkeypatch):
    pid = lab.script("import time\nready()\ntime.sleep(1000)").pid
    monkeypatch.setattr(memory_limit, "_killed_as_one", lambda groups: ["container"])
    monkeypatch.setattr(memory_limit, "_free_bytes", lambda group: 40 * MIB)
    job = LocalJob([pid], kill_grace_s=0, alone=True)
    assert job.capture_one_rank(Options(0)) is None and job.outline is None
    for read in (lambda: job.capture(Options(0)), lambda: hangdoctor.capture(pid, window=0)):
        with pytest.raises(TargetError, match="only 40 MiB"):
            read()
