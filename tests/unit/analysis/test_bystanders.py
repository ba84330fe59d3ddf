"""A rank that only waits is not blamed: where the evidence singles out no rank, none is named."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Value
from hangdoctor.postable import postable
from tests.unit.analysis.test_communicators import FIVE, SIX, any_rank, gist, one_differs
from tests.unit.changes import each_process
from tests.unit.jobs import on, waiter
from tests.unit.nccl_jobs import IN_CUDA, at_step, changed, engine, part
from tests.unit.recorded_jobs import call, done, ranks

ON_ANOTHER_LINE = waiter(line=7, state="R", native=IN_CUDA.native)
RECEIVES = waiter("recv torch/distributed/distributed_c10d.py", call=on("futex"))
IN_A_BARRIER = waiter("barrier torch/distributed/distributed_c10d.py", line=7, call=on("futex"))


@any_rank
def test_among_calls_that_nothing_counts_the_rank_on_its_own_line_is_not_blamed(odd):
    assert gist(engine(FIVE, FIVE, FIVE, threads={odd: ON_ANOTHER_LINE})) == ("hung", "rank_mismatch", None)


@any_rank
def test_one_late_rank_that_waits_for_its_gpu_is_named_and_one_of_two_is_not(odd):
    assert gist(engine(*one_differs(odd, FIVE, SIX))) == ("hung", "gpu_kernel", odd)
    assert gist(engine(*one_differs(odd, SIX, FIVE))) == ("hung", "gpu_kernel", None)


@any_rank
@pytest.mark.parametrize(("own", "usual"), [(FIVE, SIX), (SIX, FIVE)], ids=["skipped", "extra"])
def test_a_launch_that_differs_within_one_step_is_a_mismatch_whichever_rank_it_is(odd, own, usual):
    assert gist(at_step(engine(*one_differs(odd, own, usual)), 3, 3, 3)) == ("hung", "rank_mismatch", odd)


@any_rank
def test_after_a_graphs_replays_a_missing_launch_may_be_one_that_the_gpu_has_not_reached(odd):
    five, six = [changed(FIVE[0], total=45)], [changed(SIX[0], total=46)]
    assert gist(at_step(engine(*one_differs(odd, five, six)), 3, 3, 3))[1:] == ("unknown", odd)
    assert gist(at_step(engine(*one_differs(odd, six, five)), 3, 3, 3))[1:] == ("unknown", None)


def receiving_from(*sources):
    """Ranks 0 and 1 receive from these ranks, of which gloo keeps no record. Rank 2 has gone on to a barrier."""
    threads = {0: RECEIVES, 1: RECEIVES, 2: IN_A_BARRIER}
    capture = ranks([done(4)], [done(4)], [done(4), call(5, "barrier")], backend="gloo", threads=threads)

    def change(record):
        if (rank := int(record.environment["RANK"])) == 2:
            return record
        (thread,), values = record.threads, (Value(1, "src", "int", number=sources[rank]),)
        samples = tuple(replace(sample, values=values) for sample in thread.samples)
        return replace(record, threads=(replace(thread, samples=samples),))

    return each_process(capture, change)


@pytest.mark.parametrize(("sources", "rank"), [((1, 0), 0), ((2, 0), 2)], ids=["each other", "the third"])
def test_the_rank_in_a_barrier_is_blamed_only_if_a_receive_needs_it(sources, rank):
    capture = receiving_from(*sources)
    assert gist(capture) == ("hung", "rank_mismatch", rank)
    assert gist(postable(capture, hangdoctor.diagnose(capture))) == gist(capture)


@pytest.mark.parametrize(("errors", "rank"), [((0, 6, 0), 1), ((6, 6, 6), None), ((6, 2, 6), 1)])
def test_ranks_that_have_all_lost_a_peer_are_not_blamed(errors, rank):
    assert gist(engine(*([part(AllReduce=5, error=error)] for error in errors))) == ("hung", "transport", rank)


def test_an_error_that_was_read_is_listed_as_seen_and_not_as_inferred():
    verdict = hangdoctor.diagnose(engine(*([part(AllReduce=5, error=error)] for error in (6, 2, 6))))
    assert {line.kind for line in verdict.evidence if "ncclRemoteError" in line.text} == {"seen"}
