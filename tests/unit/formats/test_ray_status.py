"""The autoscaler's status, in the forms of Ray 2.61 and of older releases."""

from hypothesis import given
from hypothesis import strategies as st

from hangdoctor.formats.logs import ray_status
from hangdoctor.model import PoolDemand, PoolResource, PoolStatus

STATUS = """======== Autoscaler status: 2026-01-02 03:04:05.678 ========
Node status
---------------------------------------------------------------
Active:
 1 head
 2 gpu_workers
Idle:
 1 cpu_workers
Pending:
 10.0.0.9: gpu_workers, setting-up
Recent failures:
 (no failures)

Resources
---------------------------------------------------------------
Total Usage:
 1.0/8.0 CPU (1.0 used of 4.0 reserved in placement groups)
 0B/2.00GiB memory

From request_resources:
 {'CPU': 64.0}: 1 from request_resources()
Pending Demands:
 {'CPU': 4.0}: 1+ pending tasks/actors (1+ using placement groups)
 {'GPU': 1.0} * 2, {'CPU': 0.5, 'memory': 1e+16} * 1 (STRICT_SPREAD): 1+ pending placement groups
"""
PARSED = PoolStatus(
    "ray",
    nodes=4,
    starting_nodes=1,
    resources=(PoolResource("CPU", 8, 1, reserved=3), PoolResource("memory", 2 << 30, 0)),
    demands=(
        PoolDemand(({"CPU": 4},), in_group=True),
        PoolDemand(({"GPU": 1}, {"GPU": 1}, {"CPU": 0.5, "memory": 1e16}), "STRICT_SPREAD"),
    ),
)


def test_a_status_is_read():
    assert ray_status.parse(STATUS) == PARSED


def test_older_headings_are_read():
    older = STATUS.replace("Active:", "Healthy:").replace("Total Usage", "Usage").replace("Pending Demands", "Demands")
    assert ray_status.parse(older) == PARSED


def test_the_last_whole_status_counts():
    served = STATUS.partition(" {'CPU': 4.0}")[0] + " (no resource demands)\n"
    assert ray_status.parse(STATUS + served + STATUS[:200]).demands == ()
    assert ray_status.parse(STATUS[:200]) is None


@given(st.integers(0, len(STATUS)), st.text(max_size=8))
def test_damage_raises_nothing(at, text):
    found = ray_status.parse(STATUS[:at] + text + STATUS[at + 1 :])
    assert found is None or found.pool == "ray"
