"""Which bundles are of one run."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.api.loading import merged
from hangdoctor.api.runs import separate_runs
from tests.support import recordings
from tests.support.posting import posted
from tests.unit import changes

RANKS, LONE = "training.barrier_on_one_of_two", "locks.two_locks"


def moved(name, host="host-1", later_s=0, older_s=0, ranks="01", **variables):
    """Return a recording as made elsewhere or later, with only some of its ranks."""

    def process(old):
        return replace(old, age_s=old.age_s + older_s, environment=old.environment and old.environment | variables)

    def snapshot(old):
        kept = (each for each in old.processes if (each.environment or {}).get("RANK", "") in ranks)
        processes = tuple(replace(process(each), files=()) for each in kept)
        return replace(old, host=host, started_at=old.started_at + later_s, processes=processes)

    return changes.each_snapshot(recordings.load(name), snapshot)


PAIRS = {
    "one process, seen twice": (1, lambda: [moved(LONE), moved(LONE, later_s=600, older_s=600)]),
    "two hosts of one job": (1, lambda: [moved(RANKS, "a", ranks="0"), moved(RANKS, "b", ranks="1")]),
    "a restart with the same PIDs": (2, lambda: [moved(LONE), moved(LONE, later_s=600)]),
    "two programs on one host": (2, lambda: [moved(LONE), moved("threads.producer_died")]),
    "two programs on two hosts": (2, lambda: [moved(LONE, "a"), moved(LONE, "b")]),
    "the same ranks twice": (2, lambda: [moved(RANKS, "a"), moved(RANKS, "b")]),
    "other job ids": (2, lambda: [moved(RANKS, host, ranks=rank, SLURM_JOB_ID=rank) for host, rank in ("a0", "b1")]),
}


@pytest.mark.parametrize("form", [lambda capture: capture, posted], ids=["full", "default"])
@pytest.mark.parametrize("case", PAIRS)
def test_two_bundles(case, form):
    count, make = PAIRS[case]
    assert len(separate_runs(list(map(form, make())))) == count


def test_default_bundles_of_two_hosts_agree_on_a_jobs_name():
    first = posted(moved(RANKS, "a", ranks="0", TORCHELASTIC_RUN_ID="ingeborg"))
    second = posted(moved(RANKS, "b", ranks="1", NCCL_X="other text", TORCHELASTIC_RUN_ID="ingeborg"))
    both = merged([first, second])
    assert "ingeborg" not in str(both) and "different jobs" not in str(hangdoctor.diagnose(both).evidence)


def test_load_refuses_to_join_two_runs():
    with pytest.raises(hangdoctor.HangdoctorError, match="2 different runs"):
        hangdoctor.load(recordings.SAMPLES / "locks-two-locks.zip", recordings.SAMPLES / "threads-producer-died.zip")
