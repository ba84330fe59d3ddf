"""Lines that NCCL's log has lost are no mismatch."""

import pytest

from tests.support.logs import said
from tests.unit.importers.test_nccl_calls import Rank, answer, judged

LOOP = [1, 2, 3] * 3
NOBODY = ("unknown", "unknown", None)


def logged(sizes, odd_sizes=None, is_numbered=False):
    """Return four ranks that make calls of these sizes. Rank 2 has its own."""
    ranks = [Rank(rank).start() for rank in range(4)]
    for rank in ranks:
        for number, size in enumerate(odd_sizes if rank.rank == 2 and odd_sizes else sizes):
            rank.call(count=size, launches=number * is_numbered)
    return ranks


def without(ranks, first, count, mark=()):
    """Return the ranks, of which rank 2 has lost some calls' lines."""
    ranks[2].lines[2 + first : 2 + first + count] = mark
    return ranks


GAPS = [(0, 1), (1, 1), (4, 2), (7, 1)]


@pytest.mark.parametrize(("first", "count"), GAPS)
@pytest.mark.parametrize("sizes", [LOOP, [5] * 9], ids=["a loop", "all alike"])
def test_opcounts_show_a_gap(tmp_path, sizes, first, count):
    assert answer(judged(tmp_path, without(logged(sizes, is_numbered=True), first, count))) == NOBODY


@pytest.mark.parametrize(("first", "count"), GAPS)
@pytest.mark.parametrize("sizes", [LOOP, range(1, 10)], ids=["a loop", "all different"])
def test_a_difference_that_lost_lines_explain_is_no_hang(tmp_path, sizes, first, count):
    verdict = judged(tmp_path, without(logged(sizes), first, count))
    assert verdict.state == "unknown" and "may be missing lines" in said(verdict)


@pytest.mark.parametrize("mark", ["...", "[snip]", "... (2 lines omitted) ...", "<output truncated>"])
def test_a_mark_shows_a_gap(tmp_path, mark):
    assert answer(judged(tmp_path, without(logged(LOOP), 4, 2, [mark]))) == NOBODY


def test_opcounts_show_that_a_rank_skipped_a_call(tmp_path):
    verdict = judged(tmp_path, logged(LOOP, LOOP[:4] + LOOP[5:], is_numbered=True))
    assert answer(verdict) == ("hung", "rank_mismatch", 2)


def test_a_call_that_no_other_rank_ever_makes_is_a_mismatch(tmp_path):
    assert answer(judged(tmp_path, logged(LOOP, [*LOOP[:7], 99, 3]))) == ("hung", "rank_mismatch", 2)


def test_a_mismatch_after_a_gap_is_still_found(tmp_path):
    verdict = judged(tmp_path, without(logged(LOOP, [*LOOP[:8], 99], is_numbered=True), 1, 1))
    assert answer(verdict) == ("unknown", "rank_mismatch", 2) and "[99]" in verdict.summary


def test_a_lost_receive_is_no_hang(tmp_path):
    sender, receiver = Rank(0).start(size=2), Rank(1).start(size=2)
    for size in LOOP:
        sender.call("Send", size, size=2, root=1)
        receiver.call("Recv", size, size=2)
    del receiver.lines[4]
    assert judged(tmp_path, [sender, receiver]).state == "unknown"
