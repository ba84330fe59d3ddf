"""NCCL's own log of its calls, in the forms that its releases write."""

import pytest

import hangdoctor
from hangdoctor.importers import thinning
from tests.support.logs import STEPS, loaded, said

SPLIT = "ncclCommSplit comm {comm} rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} busId 1a000 parent {parent} "
STARTS = {
    "2.4": ["comm {comm} rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} - Init COMPLETE"],
    "2.14": ["comm {comm} rank {rank} nranks {size} cudaDev {gpu} busId 1a000 - Init COMPLETE"],
    "2.18": [
        "comm {comm} rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} busId 1a000 commId 0x{id} - Init " + event
        for event in ("START", "COMPLETE")
    ],
    "2.29": [
        prefix + "ncclCommInitRankConfig comm {comm} rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} "
        "busId 1a000 commId 0x{id} - Init " + event
        for prefix, event in (("[Rank {rank}] ", "START"), ("", "COMPLETE"))
    ],
}
SPLITS = {
    "2.22": [SPLIT + "color {color} key {rank} commId 0x0 - Init " + event for event in ("START", "COMPLETE")],
    "2.24": [SPLIT + "splitCount 1 color {color} key {rank}" + end for end in ("- Init START", " - Init COMPLETE")],
    "2.29": [SPLIT + "childCount 1 color {color} key {rank}" + end for end in ("- Init START", " - Init COMPLETE")],
}


class Rank:
    """Writes one process's lines. Two ranks share a host."""

    def __init__(self, rank, pid=700):
        self.rank, self.gpu, self.lines = rank, rank % 2, []
        self._writer = f"box{rank // 2 + 9}:{pid + rank}:{pid + rank} [{self.gpu}] NCCL INFO "

    def comm(self, number):
        return f"0x55{self.rank}0{number}"

    def start(self, forms=STARTS["2.29"], number=0, size=4, **values):
        own = {"comm": self.comm(number), "rank": self.rank, "size": size, "gpu": self.gpu, "id": f"c0ffee{number}"}
        self.lines += [self._writer + form.format(**own | values) for form in forms]
        return self

    def call(self, operation="AllReduce", count=64, number=0, size=4, datatype=7, root=0, launches=0):
        self.lines.append(
            f"{self._writer}{operation}: opCount {launches:x} sendbuff 0x7f00 recvbuff (nil) count {count} "
            f"datatype {datatype} op 0 root {root} comm {self.comm(number)} [nranks={size}] stream 0x9"
        )
        return self


def text_of(ranks):
    return "".join(f"{line}\n" for rank in ranks for line in rank.lines)


def judged(folder, files):
    return hangdoctor.diagnose(loaded(folder, files if isinstance(files, str | dict) else text_of(files)))


def answer(verdict):
    return verdict.state, verdict.cause, verdict.culprit.rank


def parted(forms=STARTS["2.29"], **odd):
    """Return four ranks that agree on one call. In the next, rank 2 differs by `odd`."""
    return [Rank(rank).start(forms).call(count=8).call(**(odd if rank == 2 else {})) for rank in range(4)]


@pytest.mark.parametrize("release", STARTS)
def test_the_rank_with_another_size_is_named(tmp_path, release):
    verdict = judged(tmp_path, parted(STARTS[release], count=32))
    assert answer(verdict) == ("hung", "rank_mismatch", 2)
    assert "rank 2 called AllReduce of float32[32] as collective 2" in verdict.summary


@pytest.mark.parametrize("odd", [{"operation": "AllGather"}, {"datatype": 9}], ids=str)
def test_another_operation_or_type(tmp_path, odd):
    assert answer(judged(tmp_path, parted(**odd))) == ("hung", "rank_mismatch", 2)


def test_another_root(tmp_path):
    verdict = judged(tmp_path, [Rank(rank).start().call("Broadcast", root=int(rank == 3)) for rank in range(4)])
    assert answer(verdict) == ("hung", "rank_mismatch", 3) and "(root 1)" in verdict.summary


@pytest.mark.parametrize("odd", [{}, {"datatype": 1, "count": 256}], ids=["the same call", "the same bytes"])
def test_calls_that_agree_blame_nobody(tmp_path, odd):
    verdict = judged(tmp_path, parted(**odd))
    assert (*answer(verdict), verdict.waits_in) == ("unknown", "unknown", None, "collective")


def test_a_file_for_each_process(tmp_path):
    files = {f"nccl.box.{700 + rank.rank}": text_of([rank]) for rank in parted(count=32)}
    assert answer(judged(tmp_path, files)) == ("hung", "rank_mismatch", 2)


@pytest.mark.parametrize("prefix", ["[2026-01-01 10:00:00] ", "0: ", "(Worker pid=7) ", "[1,0]<stdout>:", "50%|# | "])
def test_prefixes_make_no_difference(tmp_path, prefix):
    text = "".join(prefix + line for line in text_of(parted(count=32)).splitlines(keepends=True))
    assert answer(judged(tmp_path, text)) == ("hung", "rank_mismatch", 2)


@pytest.mark.parametrize("calls_before", [0, 3])
def test_a_rank_that_lacks_the_call_is_named_and_may_only_be_late(tmp_path, calls_before):
    ranks = [Rank(rank).start() for rank in range(4)]
    for rank in ranks:
        for _ in range(calls_before + (rank.rank != 1)):
            rank.call()
    verdict = judged(tmp_path, ranks)
    assert answer(verdict) == ("unknown", "unknown", 1)
    assert f"rank 1 has not reached collective {calls_before + 1}" in verdict.summary


def test_a_log_that_goes_on_is_not_hung(tmp_path):
    assert answer(judged(tmp_path, text_of(parted(count=32)) + STEPS)) == ("unknown", "rank_mismatch", 2)


def test_a_difference_that_every_rank_has_long_passed_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr("hangdoctor.importers.nccl_calls._MOST_QUEUED", 2)
    assert answer(judged(tmp_path, [rank.call().call() for rank in parted(count=32)])) == ("unknown", "unknown", None)


def test_a_long_log_is_counted_whole(tmp_path, monkeypatch):
    for name, value in {"_LONG_CHARACTERS": 0, "_ROUTINE_TIMES": 3, "_LAST_LINES": 1}.items():
        monkeypatch.setattr(thinning, name, value)
    ranks = [Rank(rank).start().call().call().call().call(count=32 + (rank == 2)) for rank in range(4)]
    assert "as collective 4 " in judged(tmp_path, ranks).summary


@pytest.mark.parametrize("release", SPLITS)
@pytest.mark.parametrize(("odd_operation", "cause"), [("AllGather", "rank_mismatch"), ("AllReduce", "unknown")])
def test_a_split_is_compared_within_itself_and_in_the_jobs_ranks(tmp_path, release, odd_operation, cause):
    ranks = [Rank(rank).start().call() for rank in range(4)]
    for rank in ranks:
        color, own = divmod(rank.rank, 2)
        rank.start(SPLITS[release], 1, 2, rank=own, color=color, parent=rank.comm(0))
        rank.call(odd_operation if rank.rank == 3 else "AllReduce", count=10 + color, number=1, size=2)
    verdict = judged(tmp_path, ranks)
    assert (verdict.cause, verdict.culprit.rank) == (cause, 3 if cause == "rank_mismatch" else None)


def test_subgroups_without_names_are_not_compared(tmp_path):
    ranks = [Rank(rank).start(STARTS["2.14"]) for rank in (0, 3)]
    for rank in ranks:
        rank.start(STARTS["2.14"], 1, 2, rank=rank.rank % 2).call(count=rank.rank + 1, number=1, size=2)
    assert answer(judged(tmp_path, ranks)) == ("unknown", "unknown", None)


def test_two_communicators_used_in_opposite_orders(tmp_path):
    ranks = [Rank(rank).start(size=2).start(number=1, size=2).call(number=rank, size=2) for rank in range(2)]
    verdict = judged(tmp_path, ranks)
    assert verdict.cause == "rank_mismatch" and "across groups" in verdict.summary


def test_groups_side_by_side_with_no_communicator_of_all_ranks(tmp_path):
    ranks = [Rank(rank).start(size=2, rank=rank % 2, id=f"ab{rank // 2}") for rank in range(4)]
    for rank in ranks:
        rank.call("Broadcast" if rank.rank == 1 else "AllReduce", count=1 + rank.rank // 2, size=2)
    verdict = judged(tmp_path, ranks)
    assert verdict.cause == "rank_mismatch" and verdict.culprit.rank in (0, 1) and "group ab0" in verdict.summary


def test_only_the_last_run_counts(tmp_path):
    again = [Rank(rank, pid=900).start(id="beef").call() for rank in range(4)]
    assert answer(judged(tmp_path, [*parted(count=32), *again])) == ("unknown", "unknown", None)


@pytest.mark.parametrize(
    ("received", "cause", "ranks"), [(64, "unknown", [None]), (32, "rank_mismatch", [0, 1]), (None, "unknown", [1])]
)
def test_a_send_is_matched_with_its_receive(tmp_path, received, cause, ranks):
    sender, receiver = Rank(0).start(size=2).call("Send", size=2, root=1), Rank(1).start(size=2)
    if received:
        receiver.call("Recv", received, size=2)
    verdict = judged(tmp_path, [sender, receiver])
    assert verdict.cause == cause and verdict.culprit.rank in ranks


def _tail(sizes_by_rank, first_launches=None):
    ranks = [Rank(rank) for rank in range(4)]
    for rank, sizes in zip(ranks, sizes_by_rank, strict=True):
        for index, size in enumerate(sizes):
            rank.call(count=size, launches=first_launches[rank.rank] + index if first_launches else 0)
    return ranks


@pytest.mark.parametrize(
    "ranks",
    [_tail([[1, 2], [1, 2], [1, 9], [1, 2]]), _tail([[1, 2], [2], [1, 9], [7, 1, 2]], [26, 27, 26, 25])],
    ids=["by their order", "by opCount"],
)
def test_the_end_of_a_log_names_the_rank_but_shows_no_hang(tmp_path, ranks):
    verdict = judged(tmp_path, ranks)
    assert answer(verdict) == ("unknown", "rank_mismatch", 2)
    assert "lined up wrongly" in said(verdict) and "numbered by host and GPU" in verdict.gaps[0].why


@pytest.mark.parametrize(
    "ranks",
    [
        _tail([[1, 2], [1, 2], [2, 3], [1, 2]]),
        _tail([[1, 2], [1, 2], [2], [1, 2]]),
        _tail([[1, 2], [2], [1, 2], [7, 1, 2]], [26, 27, 26, 25]),
    ],
    ids=["one is ahead", "one has fewer lines", "by opCount"],
)
def test_the_cut_end_of_a_healthy_log_shows_no_mismatch(tmp_path, ranks):
    assert answer(judged(tmp_path, ranks)) == ("unknown", "unknown", None)
