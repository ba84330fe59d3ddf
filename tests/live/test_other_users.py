"""Another user's job: without root it is reported from /proc, and root is not tricked by it."""

import os
import sys

import pytest

from tests.support import needs
from tests.support.harness import members

pytestmark = needs.root
SECRET = "the combination is swordfish"

# It starts as root, whose Python the user may not be allowed to read, and then becomes the user.
AS_NOBODY = """
import ctypes, os, threading
os.chmod(".", 0o777)
def become_nobody():
    os.setgroups([])
    os.setresgid(65534, 65534, 65534)
    os.setresuid(65534, 65534, 65534)
    ctypes.CDLL(None).prctl(4, 1)
def hang_in(file):
    ready()
    exec(compile("threading.Event().wait()", file, "exec"))
"""


@pytest.fixture
def private(lab):
    """Only the file's own mode protects it."""
    for folder in (lab.folder, *lab.folder.parents[:3]):
        if folder.name.startswith(("pytest", "popen", "test")):
            folder.chmod(folder.stat().st_mode | 0o011)
    path = lab.folder / "private"
    path.write_text(f"{SECRET}\n")
    path.chmod(0o600)
    return path


def everything_said(lab, job):
    done = lab.run("attach", job.pid, "--window", 0, "--all", "--full", "-o", "b.zip")
    return done.stdout + "".join(members(lab.folder / "b.zip").values())


def test_without_the_right_to_trace_it(lab):
    job = lab.script(AS_NOBODY + "become_nobody()\nhang_in('x')")
    powerless = ["setpriv", "--bounding-set", "-sys_ptrace,-dac_override,-dac_read_search,-sys_admin,-perfmon"]
    verdict = lab.attach(job, before=powerless)
    (gap,) = (each for each in verdict["gaps"] if each["pid"] == job.pid)
    assert gap["kind"] == "denied" and "SYS_PTRACE" in gap["remedy"]
    assert verdict["culprit"]["pid"] == job.pid and verdict["confidence"] == "low"


def test_what_the_user_may_read_is_read(lab, private):
    private.chmod(0o644)
    assert SECRET in everything_said(lab, lab.script(AS_NOBODY + "become_nobody()\nhang_in('private')"))


@pytest.mark.parametrize(
    "trick",
    [
        "hang_in(os.path.abspath('private'))",
        "os.symlink('private', 'model.py'); hang_in('model.py')",
        "hang_in(f'/proc/{os.getppid()}/root' + os.path.abspath('private'))",
        "hang_in(f'/proc/{os.getppid()}/environ')",
        "os.dup2(os.open('out', os.O_WRONLY | os.O_CREAT), 1); os.unlink('out'); os.symlink('private', 'out "
        "(deleted)'); hang_in('x')",
        "os.dup2(os.open('private', os.O_PATH), 1); hang_in('x')",
    ],
    ids=[
        "forged frame",
        "symlinked script",
        "through /proc",
        "root's environment",
        "symlinked log",
        "descriptor of a path",
    ],
)
def test_root_reads_nothing_that_the_user_could_not(lab, private, trick):
    said = everything_said(lab, lab.script(f"{AS_NOBODY}become_nobody()\n{trick}"))
    assert "hang_in" in said and SECRET not in said and f"PATH={os.environ['PATH'][:20]}" not in said


def test_root_opens_no_fifo_or_device_that_a_frame_names(lab, private):
    os.mkfifo(lab.folder / "pipe.py", 0o666)
    writer = lab.start(sys.executable, "-c", "open('pipe.py', 'w')")
    job = lab.script(f"{AS_NOBODY}become_nobody()\nhang_in('pipe.py')")
    assert "pipe.py" in everything_said(lab, job) and writer.poll() is None


@pytest.mark.parametrize("name", ["b.zip", "folder/b.zip", "folder", "folder/new/"])
def test_root_writes_through_no_symlink_of_the_users(lab, private, name):
    (lab.folder / "system").mkdir(0o700)
    job = lab.script(
        f"{AS_NOBODY}become_nobody()\nos.symlink('private', 'b.zip')\nos.symlink('system', 'folder')\nhang_in('x')"
    )
    verdict = lab.attach(job, "-o", name, window=0)
    assert lab.text("private") == f"{SECRET}\n" and os.listdir(lab.folder / "system") == []
    assert verdict["bundle"].startswith(str(lab.folder / "tmp"))
