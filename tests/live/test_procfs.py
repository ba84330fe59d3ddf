"""What /proc shows of a process's children, on real processes."""

import pytest

from hangdoctor.system import procfs

_IN_A_THREAD = "import threading\nthread = threading.Thread(target=lambda: [{}, ready(), input()])\nthread.start()"


@pytest.mark.parametrize(
    ("code", "never"),
    [
        ("ready()", True),
        ("subprocess.run('true')\nready()", False),
        ("child = subprocess.Popen(['sleep', 'infinity'])\nready()", False),
        (_IN_A_THREAD.format("subprocess.Popen(['sleep', 'infinity'])"), False),
    ],
    ids=["none", "collected", "living", "of another thread"],
)
def test_whether_a_process_never_had_children(lab, code, never):
    job = lab.script(f"import subprocess, time\n{code}\ntime.sleep(1000)")
    assert procfs.never_had_children(job.pid) == never
