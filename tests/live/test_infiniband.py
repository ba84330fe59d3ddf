"""RDMA ports, on a made-up sysfs tree. None of this has run on a real card."""

import os
import threading

import pytest

from tests.support import needs

pytestmark = needs.root

OWN_DEV = (
    "mount -t tmpfs none /dev && mkdir /dev/infiniband && touch /dev/null /dev/infiniband/uverbs1"
    ' && exec "$@" 9</dev/infiniband/uverbs1'
)
OWN_SYSFS = ["unshare", "-m", "sh", "-c", 'mount --bind class /sys/class && exec "$@"', "sh"]
WAITS = """
import ctypes, math, os
with open(os.environ["STANDIN_STATE"], "w") as state:
    print(f"driver version=570.86.15\\ngpu util=100 watts=95 limit=400\\nprocess pid={os.getpid()} gpu=0", file=state)
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuCtxSetFlags(4)
cuda.standinLaunch(ctypes.c_double(math.inf))
ready()
cuda.cuStreamSynchronize(None)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def attach(gpu_lab):
    """The job has mlx5_1 open. mlx5_0 is somebody else's, and a read of its state would never return."""
    top = gpu_lab.folder / "class"
    for number in range(2):
        write(top / f"infiniband_verbs/uverbs{number}/ibdev", f"mlx5_{number}")
        write(top / f"infiniband/mlx5_{number}/ports/1/counters/symbol_error", "N/A (no PMA)")
    os.mkfifo(top / "infiniband/mlx5_0/ports/1/state")
    write(top / "infiniband/mlx5_1/ports/1/state", "4: ACTIVE")
    job = gpu_lab.script(WAITS, before=["unshare", "-m", "sh", "-c", OWN_DEV, "sh"])

    def with_file(name, first=None, second=None):
        """It reads one way and then the other, or with neither, blocks."""
        path = top / "infiniband/mlx5_1/ports/1" / name
        path.unlink(missing_ok=True)
        os.mkfifo(path)

        def answer():
            with path.open("w") as fifo:
                path.unlink()
                write(path, second)
                fifo.write(f"{first}\n")

        if first is not None:
            threading.Thread(target=answer, daemon=True).start()
        return gpu_lab.attach(job, "-o", "b.zip", before=OWN_SYSFS, window=0.5)

    return with_file


@pytest.mark.parametrize(
    ("change", "state", "cause", "says"),
    [
        (("counters/port_rcv_data", 0, 2**38), "unknown", "gpu_kernel", "crossed port mlx5_1:1"),
        (("state", "4: ACTIVE", "1: DOWN"), "hung", "transport", "port mlx5_1:1"),
    ],
)
def test_a_port_is_read_at_both_ends_of_the_window(gpu_lab, attach, change, state, cause, says):
    verdict = attach(*change)
    assert (verdict["state"], verdict["cause"]) == (state, cause) and says in verdict["summary"], verdict["summary"]
    assert "InfiniBand" not in str(verdict["gaps"])
    assert gpu_lab.verdict("analyze", "b.zip")["summary"] == verdict["summary"]


def test_a_counter_that_never_answers_is_abandoned(gpu_lab, attach):
    verdict = attach("counters/port_xmit_data")
    assert (verdict["state"], verdict["cause"]) == ("hung", "gpu_kernel")
    assert [gap["kind"] for gap in verdict["gaps"] if "InfiniBand" in gap["what"]] == ["stalled"]
    assert gpu_lab.own_processes() == {}
