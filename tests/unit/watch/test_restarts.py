"""When a restart is of use, when the GPUs are free for it, and which step a checkpoint belongs to."""

import pytest

from hangdoctor.model import Capture, Driver, Gpu, GpuHolder, GpuSample, Process, Snapshot, StepSource
from hangdoctor.watch.actions.killer import Hang, reason_to_give_up
from hangdoctor.watch.jobs.leftovers import held_memory
from hangdoctor.watch.jobs.steps import StepTrail

GIB = 1 << 30


@pytest.mark.parametrize(
    ("hangs", "gives_up"),
    [
        ([("socket_wait", "a", 5)], False),
        ([("socket_wait", "a", 5), ("socket_wait", "a", 6)], False),
        ([("socket_wait", "a", 5), ("socket_wait", "b", 5)], False),
        ([("socket_wait", "a", None), ("socket_wait", "a", None)], False),
        ([("socket_wait", "a", 0), ("socket_wait", "a", 0)], True),
        ([("socket_wait", "a", 5), ("lock_cycle", "b", 2), ("socket_wait", "a", 5)], True),
        ([("gpu_fault", "a", 5)], True),
        ([("driver_stall", "a", None)], True),
    ],
)
def test_giving_up(hangs, gives_up):
    assert bool(reason_to_give_up([Hang(*hang) for hang in hangs])) == gives_up


def driver(used_gib, **holders_gib):
    pids = {"job": 7, "neighbour": 9}
    holders = tuple(GpuHolder(pids[who], pids[who], used_bytes=gib * GIB) for who, gib in holders_gib.items())
    return Driver(gpus=(Gpu(0, samples=(GpuSample(used_bytes=used_gib * GIB),), holders=holders),))


@pytest.mark.parametrize(
    ("now", "left"),
    [
        (driver(41, job=30, neighbour=10), "GPU 0 still lists the job's pid 7"),
        (driver(41, neighbour=10), "GPU 0 still has 30 GiB in use, which the driver lists under no process"),
        (Driver(stalled_call="nvmlInit"), "GPU 0 cannot be read"),
        (driver(11, neighbour=10), None),
        (driver(61, neighbour=60), None),
    ],
)
def test_only_the_jobs_own_memory_is_waited_for(now, left):
    hung = Capture(1, (Snapshot(processes=(Process(7),), driver=driver(41, job=30, neighbour=10)),))
    assert held_memory(hung, now) == left


STEP, BATCH = (StepSource("counter", "host", 7, name=name) for name in ("global_step", "index"))


def test_a_week_of_steps_takes_little_room_and_is_still_told_right():
    trail = StepTrail()
    for second in range(0, 7 * 86400, 10):
        trail.add(STEP, 3 * second, second)
    assert len(trail._readings) <= 4096
    assert all(abs(trail.step_at(STEP, when) - 3 * when) <= 1 for when in (5, 100_003, 600_000))


def test_no_step_is_told_for_a_time_that_this_count_does_not_cover():
    trail = StepTrail()
    for second, (source, value) in enumerate([(STEP, 50), (STEP, 60), (BATCH, 1), (STEP, 70)], 10):
        trail.add(source, value, second)
    assert [trail.step_at(STEP, 9), trail.step_at(STEP, 11), trail.step_at(BATCH, 12)] == [None, 60, None]
    trail.add(STEP, 0, 14)
    assert trail.step_at(STEP, 11) is None
