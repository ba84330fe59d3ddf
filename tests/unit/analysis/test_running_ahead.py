"""A rank that sleeps between NCCL calls slows the job only if its calls do not pile up."""

import pytest

import hangdoctor
from hangdoctor.model import IN_MEMORY, Collective, FlightRecord, ProcessGroup, as_runs
from tests.unit.jobs import SLEEP, job, process, waiter


def sleeps_with_pending_calls(*ages_s):
    group = ProcessGroup("0", "nccl", "default_pg", as_runs(range(2)))
    calls = (
        Collective("0", number, "all_reduce", backend="nccl", order=number, age_s=age_s)
        for number, age_s in enumerate(ages_s, 1)
    )
    record = FlightRecord(IN_MEMORY, 0, tuple(calls), pid=10, process_groups=(group,))
    return job(process(10, waiter(call=SLEEP, counts=True), rank=(0, 2)), flight_records=(record,))


@pytest.mark.parametrize(
    ("ages_s", "state", "rank"),
    [((), "slow", 0), ((0.2, 0.1), "slow", 0), ((3.4, 0.01), "progressing", None)],
    ids=["none pending", "one step's calls", "seconds of calls"],
)
def test_a_rank_that_is_far_ahead_is_not_blamed_for_its_sleep(ages_s, state, rank):
    verdict = hangdoctor.diagnose(sleeps_with_pending_calls(*ages_s))
    assert (verdict.state, verdict.culprit.rank) == (state, rank)
