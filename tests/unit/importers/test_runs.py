"""One run's failure explains nothing of another's, and a launcher's buffer is no new run."""

import json

import pytest

import hangdoctor
from hangdoctor.errors import InputError
from tests.support.logs import STEPS, loaded, said
from tests.unit.importers.test_dead_jobs import BAD, CLOSED, of, raised, torchrun, verdict_on, watchdog

BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
NOTICED = "failed (exitcode: 1) local_rank: 1 (pid: 101) of binary: python\n"
OPENING, OTHER, TEE = "loading the model\n", "KeyError: 'image'", "[default{}]:"


def steps(first, last):
    return "".join(f"step {step} loss 0.5\n" for step in range(first, last))


def crash(rank, exception, pids="10", first_rank=0):
    """Return how a launcher's two ranks end when one of them raises."""
    peer = first_rank + 1 - (rank - first_rank)
    summary = torchrun({rank: 1, peer: 1}, first_rank=first_rank).replace("pid: 10", f"pid: {pids}")
    return of(rank, raised(exception)) + of(peer, raised(CLOSED)) + summary


def tee(text):
    return of(0, text, TEE) + of(1, text, TEE)


ENDINGS = {
    "an exception": (crash(1, BAD), BAD),
    "a kill": (of(0, raised(CLOSED)) + torchrun({1: -9, 0: 1}), "SIGKILL"),
    "below srun's own line": (crash(1, BAD), BAD),
}


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.parametrize("flushed", [0, 3])
def test_steps_below_the_launchers_summary_hide_no_failure(tmp_path, name, flushed):
    ending, words = ENDINGS[name]
    after = "srun: error: n1: task 0: Exited with exit code 1\n" if "srun" in name else ""
    verdict = verdict_on(tmp_path, tee(steps(0, flushed)) + ending + tee(steps(flushed, 9)) + after)
    assert (verdict.cause, verdict.culprit.rank, verdict.ended) == ("rank_exited", 1, True)
    assert words in verdict.summary and "buffered output" in said(verdict)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", BANNER + tee(STEPS)),
        (tee(STEPS), tee(STEPS)),
        (tee(OPENING + STEPS), tee(OPENING + steps(5, 9))),
        ("", STEPS),
    ],
    ids=["the launcher starts", "the steps go back", "the first line recurs", "no launcher copied them"],
)
def test_a_job_that_works_again_has_not_ended_but_its_failure_is_told(tmp_path, before, after):
    verdict = verdict_on(tmp_path, before + crash(1, BAD) + after)
    assert (verdict.state, verdict.culprit.rank, verdict.ended) == ("unknown", None, False)
    assert "rank 1 exited with status 1, and steps follow" in said(verdict)


FIRST_RUNS = {
    "the launcher starts": BANNER + crash(1, BAD) + BANNER,
    "the steps go back": STEPS + crash(1, BAD) + STEPS,
    "the first line recurs": OPENING + STEPS + crash(1, BAD) + OPENING + steps(5, 9),
    "the launcher ends twice": crash(1, BAD),
    "a kill": of(0, raised(CLOSED)) + torchrun({1: -9, 0: 1}),
    "a timeout": watchdog(0) + watchdog(1) + torchrun({0: -6, 1: -6}),
    "torchrun restarts": STEPS + of(1, raised(BAD)) + of(0, raised(CLOSED)) + NOTICED + STEPS,
}


@pytest.mark.parametrize("name", FIRST_RUNS)
def test_the_last_run_that_failed_is_diagnosed(tmp_path, name):
    verdict = verdict_on(tmp_path, FIRST_RUNS[name] + crash(0, OTHER, pids="20"))
    assert (verdict.culprit.rank, verdict.culprit.pid, verdict.state) == (0, 200, "unknown")
    assert OTHER in verdict.summary and "holds 2 runs" in said(verdict) and BAD not in said(verdict)


def test_two_runs_timeouts_are_no_mismatch(tmp_path):
    first = watchdog(0).replace("ALLREDUCE", "BROADCAST") + torchrun({0: -6, 1: -15})
    verdict = verdict_on(tmp_path, BANNER + first + BANNER + watchdog(1) + watchdog(2))
    assert verdict.state == "hung" and verdict.cause != "rank_mismatch" and "BROADCAST" not in said(verdict)


@pytest.mark.parametrize("between", [BANNER, STEPS, ""])
@pytest.mark.parametrize("order", [1, -1])
def test_the_joined_logs_of_two_hosts_are_one_run(tmp_path, between, order):
    hosts = [crash(1, BAD), crash(2, CLOSED, first_rank=2)][::order]
    verdict = verdict_on(tmp_path, "".join(between + host for host in hosts))
    assert verdict.culprit.rank == 1 and "runs that failed" not in said(verdict)


def test_a_summary_that_is_pasted_above_its_echo_is_one_run(tmp_path):
    assert verdict_on(tmp_path, torchrun({1: -9, 0: 1}) + of(0, raised(CLOSED))).culprit.rank == 1


@pytest.mark.parametrize(("work", "rank"), [(STEPS, 0), ("", 1)])
def test_an_earlier_attempt_counts_only_if_the_job_never_worked_again(tmp_path, work, rank):
    files = {"attempt_0/1/stderr.log": raised(BAD), "attempt_1/0/stderr.log": raised(OTHER)}
    assert verdict_on(tmp_path, files | {"attempt_1/0/stdout.log": work}).culprit.rank == rank


def _folders(second_rank):
    first, second = of(1, raised(BAD)), of(second_rank, raised(CLOSED))
    listings = {f"{host}/attempt_0/0/stdout.log": "0: NVIDIA H100\n" for host in "ab"}
    return listings | {"a/attempt_0/1/stderr.log": first, "b/attempt_0/0/stderr.log": second}


@pytest.mark.parametrize(
    ("of_two_runs", "of_two_hosts"),
    [
        (_folders(0), _folders(2)),
        (
            {"1.out": crash(1, BAD), "2.out": crash(0, OTHER, pids="20")},
            {"1.out": crash(1, BAD), "2.out": crash(2, CLOSED, first_rank=2), "copy.out": crash(1, BAD)},
        ),
    ],
    ids=["torchrun's folders", "its summaries"],
)
def test_the_files_of_two_launches_are_refused(tmp_path, of_two_runs, of_two_hosts):
    with pytest.raises(InputError, match="from different runs"):
        loaded(tmp_path, of_two_runs)
    assert verdict_on(tmp_path, of_two_hosts).culprit.rank == 1


NOW_S, DAY_S = 1_700_000_000, 86400


def dump(finished, pending="all_reduce", at_s=NOW_S):
    """Return a dump of a rank of three, which has finished some calls and may wait in the next."""
    names = ["all_reduce"] * finished + ([pending] if pending else [])
    entries = [
        {
            "profiling_name": f"nccl:{name}",
            "process_group": ["0", "default_pg"],
            "collective_seq_id": number,
            "state": "completed" if number <= finished else "scheduled",
            "time_created_ns": (at_s + number) * 10**9,
            "timeout_ms": 600_000,
        }
        for number, name in enumerate(names, 1)
    ]
    return json.dumps({"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries})


def skipped(capture):
    return {file.name for file in capture.inputs if file.skipped}


@pytest.mark.parametrize(("old", "new"), [(4, 4), (2, 4), (6, 4), (4, 0)])
def test_a_dump_that_an_earlier_job_left_behind_is_skipped(tmp_path, old, new):
    files = {"trace_0": dump(new), "trace_1": dump(new), "trace_2": dump(old, "broadcast", NOW_S - DAY_S)}
    capture = loaded(tmp_path, files)
    assert skipped(capture) == {"trace_2"} and hangdoctor.diagnose(capture).cause != "rank_mismatch"


@pytest.mark.parametrize("odd", [dump(4, "broadcast"), dump(4, "broadcast", NOW_S - 200), dump(4, None)])
def test_the_odd_rank_of_one_job_is_kept(tmp_path, odd):
    capture = loaded(tmp_path, {"trace_0": dump(4), "trace_1": dump(4), "trace_2": odd})
    assert not skipped(capture) and hangdoctor.diagnose(capture).culprit.rank == 2


def test_of_two_folders_with_the_same_ranks_the_newer_counts(tmp_path):
    older = {f"a/trace_{rank}": dump(4, "broadcast", NOW_S - 5) for rank in range(3)}
    capture = loaded(tmp_path, older | {"b/trace_0": dump(4), "b/trace_1": dump(4), "c/trace_1": dump(4)})
    assert skipped(capture) == older.keys() and hangdoctor.diagnose(capture).cause != "rank_mismatch"
