"""The kernel takes the collector's offer to be killed first."""

import subprocess
import sys

OFFERS = """
import os
from hangdoctor.system import memory_limit
memory_limit._be_killed_first()
os.system("cat /proc/self/oom_score_adj")
"""


def test_the_collectors_children_are_killed_first():
    assert subprocess.check_output([sys.executable, "-c", OFFERS], text=True) == "1000\n"
