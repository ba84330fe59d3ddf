"""The output of a job that has died: its first failure, apart from the echoes."""

import itertools
import json

import pytest

import hangdoctor
from hangdoctor.api.loading import merged
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.report.render.shared_lines import headline
from tests.support.logs import KNOWN_LINES, STEPS, loaded, said
from tests.support.thorough import combinations
from tests.unit.recorded_jobs import call, dumps

BAD = "ValueError: sample 7 has no label"
CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:4000"
TIMED_OUT = "RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation"
HANDLING = "During handling of the above exception, another exception occurred:\n"


def raised(exception, line=30):
    return (
        f'Traceback (most recent call last):\n  File "/job/train.py", line {line}, in <module>\n    step()\n'
        f'  File "/env/site-packages/torch/nn/module.py", line 9, in call\n    return run()\n{exception}\n'
    )


def of(rank, text, prefix="[rank{}]: "):
    return "".join(f"{prefix.format(rank)}{line}\n" for line in text.splitlines())


def watchdog(rank):
    work = "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600001 milliseconds before timing out."
    return f"[rank{rank}]:[E101 NCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation timeout: {work}\n"


def torchrun(statuses, stopped=(), first_rank=0):
    """The first of `statuses` is its "Root Cause"."""
    rows = [
        f"[{at}]:\n  time      : 2025-01-01_10:00:00\n  host      : node1\n  rank      : {rank} (local_rank: "
        f"{rank - first_rank})\n  exitcode  : {status} (pid: {100 + rank})\n  error_file: <N/A>\n  traceback : none\n"
        for at, (rank, status) in enumerate(statuses.items())
    ]
    rank, status = next(iter(statuses.items()))
    return (
        "".join(f"Sending process {100 + rank} closing signal SIGTERM\n" for rank in stopped)
        + f"failed (exitcode: {status}) local_rank: {rank - first_rank} (pid: {100 + rank}) of binary: python\n"
        + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"======\ntrain.py FAILED\n------\nFailures:\n{''.join(rows[1:])}------\n"
        + f"Root Cause (first observed failure):\n{rows[0]}======\n"
    )


def error_file(exception, at):
    return json.dumps(
        {"message": {"message": exception, "extraInfo": {"py_callstack": raised(exception), "timestamp": str(at)}}}
    )


def verdict_on(folder, files):
    return hangdoctor.diagnose(loaded(folder, files))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_exception_among_its_echoes_in_any_order(tmp_path, order):
    text = "".join(of(rank, raised(BAD, 12) if rank == 2 else raised(CLOSED)) for rank in order)
    verdict = verdict_on(tmp_path, STEPS + text + torchrun({0: 1, 1: 1, 2: 1}))
    assert (verdict.cause, verdict.waits_in, verdict.ended) == ("rank_exited", "collective", True)
    culprit = verdict.culprit
    assert (culprit.rank, culprit.pid, culprit.host, culprit.file, culprit.line) == (
        2,
        102,
        "node1",
        "/job/train.py",
        12,
    )
    assert BAD in verdict.summary and "ranks 0-1 only" in said(verdict) and headline(verdict) == "ENDED"


OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
CASES = {
    "killed": (of(0, raised(CLOSED)) + torchrun({0: 1, 1: -9, 2: -15}, [2]), 1, "SIGKILL"),
    "crashed": (of(0, raised(CLOSED)) + torchrun({0: 1, 1: -11}), 1, "SIGSEGV"),
    "a rarer signal": (of(0, raised(CLOSED)) + torchrun({0: 1, 1: -10}), 1, "SIGUSR1"),
    "exited": (of(0, raised(CLOSED)) + torchrun({0: 1, 1: 3}), 1, "status 3"),
    "killed, beside an echo in other words": (of(0, raised("OSError: lost")) + torchrun({0: 1, 1: -9}), 1, "SIGKILL"),
    "a kill by the launcher": (of(0, raised(BAD)) + torchrun({0: 1, 1: -9}, [1]), 0, BAD),
    "aborts by the watchdog": (of(2, raised(BAD)) + watchdog(0) + watchdog(1) + torchrun({0: -6, 1: -6}), 2, BAD),
    "a failed clean-up": (of(1, raised(BAD) + HANDLING + raised(CLOSED)) + of(0, raised(CLOSED)), 1, BAD),
    "a wrapped echo": (of(0, raised(CLOSED) + HANDLING + raised("Failed: step 4")) + of(1, raised(BAD)), 1, BAD),
    "an exception of any name": (of(1, raised("data.BadShard: 7")) + of(0, raised(CLOSED)), 1, "BadShard"),
    "one that was survived": (of(0, raised("OSError: flaky") + STEPS + raised(CLOSED)) + of(1, raised(BAD)), 1, BAD),
    "one that is ignored": (of(0, "Exception ignored in: <f>\n" + raised("KeyError: 1")) + of(1, raised(BAD)), 1, BAD),
    "two in order": (of(3, raised(BAD)) + of(1, raised("KeyError: 1")) + of(0, raised(CLOSED)), 3, BAD),
    "no rank on its lines": (raised(BAD) + torchrun({1: 1, 0: -15}, [0]), 1, BAD),
    "no rank on any line": (raised(BAD) + raised(CLOSED) + torchrun({0: 1, 1: 1}), None, BAD),
    "far from the end": (raised(BAD) + raised(CLOSED) * 300 + torchrun({0: 1, 1: 1}), None, BAD),
    "Slurm's memory": (
        of(0, raised(CLOSED)) + OOM + "srun: error: n2: task 5: Out Of Memory\n",
        5,
        "ran out of memory",
    ),
    "Slurm's labels": (of(0, raised(CLOSED), "{}: ") + of(4, raised(BAD), "{}: "), 4, BAD),
    "Slurm's kills": (
        "srun: error: n1: task 2: Segmentation fault\nsrun: Terminating StepId=7.0\nsrun: error: n1: task 0: Killed\n",
        2,
        "SIGSEGV",
    ),
    "torchrun under srun": (
        of(1, torchrun({9: -9}, first_rank=8), "{}: ") + OOM + "srun: error: n2: task 1: Out Of Memory\n",
        9,
        "cgroup ran out of memory",
    ),
    "mpirun": ("mpirun noticed that process rank 3 with PID 0 on node n1 exited on signal 9 (Killed).", 3, "SIGKILL"),
    "a log folder": (
        {
            "run/attempt_0/0/stderr.log": raised(CLOSED),
            "run/attempt_0/0/error.json": error_file(CLOSED, 100),
            "run/attempt_0/1/error.json": error_file("KeyError: 1", 102),
            "run/attempt_0/2/error.json": error_file(BAD, 101),
        },
        2,
        BAD,
    ),
    "a second node's folder": (
        {
            "a/attempt_0/1/stderr.log": of(1, raised(CLOSED)),
            "b/attempt_0/1/stderr.log": of(9, raised(BAD)),
            "b/attempt_0/1/error.json": error_file(BAD, 101),
        },
        9,
        BAD,
    ),
    "restarts": (
        {"run/attempt_2/1/error.json": error_file(BAD, 1), "run/attempt_10/0/error.json": error_file("KeyError", 9)},
        1,
        BAD,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_failure(tmp_path, name):
    files, rank, words = CASES[name]
    verdict = verdict_on(tmp_path, files)
    assert (verdict.cause, verdict.culprit.rank) == ("rank_exited", rank) and words in verdict.summary


def test_ranks_that_fail_alike_are_not_told_apart(tmp_path):
    verdict = verdict_on(tmp_path, "".join(of(rank, raised(BAD)) for rank in (2, 0, 1)) + torchrun({2: 1, 0: 1, 1: 1}))
    assert (verdict.culprit.rank, verdict.culprit.line) == (None, 30) and "ranks 0-2 failed" in verdict.summary


def test_a_known_failure_keeps_its_cause_and_gains_its_rank(tmp_path):
    text = of(1, raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")) + watchdog(0)
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("hung", "gpu_fault", 1)


@pytest.mark.parametrize(
    "text",
    [
        watchdog(0) + watchdog(1) + torchrun({0: -6, 1: -6}),
        watchdog(0) + watchdog(1) + of(1, raised("RuntimeError: CUDA error: unspecified launch failure")),
        of(0, raised(CLOSED)) + torchrun({0: 1, 1: -15}, [1]),
    ],
)
def test_echoes_alone_name_no_first_failure(tmp_path, text):
    verdict = verdict_on(tmp_path, text)
    assert verdict.culprit.rank is None and "failed first" not in said(verdict)


def test_the_one_rank_that_did_not_time_out(tmp_path):
    text = of(0, raised(TIMED_OUT)) + of(2, raised(TIMED_OUT)) + torchrun({0: 1, 2: 1, 1: -15}, [1])
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state, verdict.stalled_s, verdict.culprit.rank, verdict.confidence) == ("hung", 5, 1, "low")


def test_a_job_that_ran_into_its_time_limit_is_told_by_its_own_last_line(tmp_path):
    end = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
    verdict = verdict_on(tmp_path, "saving the model\n" + end)
    assert verdict.ended and "`saving the model`" in verdict.summary and "TIME LIMIT" in said(verdict)
    assert not verdict_on(tmp_path, end + STEPS).ended


@pytest.mark.parametrize(
    ("text", "waits_in"),
    [
        ("Watchdog timeout (self.watchdog_timeout=300)\nrun.sh: line 3:    11 Killed     python serve.py\n", "gpu"),
        (watchdog(0) + "run.sh: line 3:    11 Killed     torchrun train.py\n", "collective"),
        ("Out of memory: Killed process 42 (python3)\nnfs: server a not responding, still trying\n", "io"),
        ("Out of memory: Killed process 42 (chrome)\n" + watchdog(0), "collective"),
    ],
)
def test_a_kill_of_no_known_rank_does_not_explain_a_stall(tmp_path, text, waits_in):
    verdict = verdict_on(tmp_path, text)
    assert verdict.waits_in == waits_in and "killed" not in verdict.summary


def test_stacks_from_before_a_kill_say_more_than_the_kill(tmp_path):
    dump = 'Thread 7 (idle): "MainThread"\n    readinto (socket.py:7)\n    <module> (train.py:3)\n'
    assert verdict_on(tmp_path, {"rank1.txt": dump, "job.log": torchrun({1: -9})}).cause == "socket_wait"


def test_a_log_is_told_by_its_end_before_ctrl_c(tmp_path):
    text = "Using /cache as PyTorch extensions root...\nSending process 9 closing signal SIGINT\n" + raised(
        "KeyboardInterrupt"
    )
    assert verdict_on(tmp_path, text).cause == "file_lock"


@pytest.mark.parametrize("prefix", ["", "[rank{}]: "])
def test_a_timeout_that_nobody_echoes_still_shows_its_wait(tmp_path, prefix):
    text = (
        raised("TimeoutError: timed out")
        .replace("torch/nn/module.py", "../socket.py")
        .replace("in call", "in readinto")
    )
    assert verdict_on(tmp_path, of(1, text, prefix)).cause == "socket_wait"


def test_the_first_rank_to_report_a_mismatch_is_not_blamed(tmp_path):
    text = "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running collective: {}"
    verdict = verdict_on(tmp_path, of(1, raised(text.format(1, "BARRIER"))) + of(0, raised(text.format(0, "GATHER"))))
    assert (verdict.cause, verdict.culprit.rank) == ("rank_mismatch", None)


def test_dumps_name_the_missing_rank_and_its_log_says_why(tmp_path):
    capture = merged([dumps([call(5)], []), loaded(tmp_path, of(1, raised(BAD)) + watchdog(0))])
    verdict = hangdoctor.diagnose(capture)
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("hung", "rank_exited", 1) and BAD in verdict.summary


@pytest.mark.parametrize(("echo", "cause"), [(CLOSED, "rank_exited"), (TIMED_OUT, "unknown")])
def test_the_one_rank_whose_folder_shows_no_failure(tmp_path, echo, cause):
    files = {f"run/attempt_0/{rank}/stderr.log": "" if rank == 1 else raised(echo) for rank in range(3)}
    verdict = verdict_on(tmp_path, files)
    assert (verdict.cause, verdict.culprit.rank, verdict.confidence) == (cause, 1, "low") and verdict.ended
    assert "alone" not in said(verdict_on(tmp_path, files | {"run/attempt_0/3/stderr.log": ""}))


def test_an_exception_that_a_quiet_rank_lived_through_is_no_failure(tmp_path):
    caught = raised(BAD).replace("<module>", "load")
    for files in (of(1, raised(BAD)) + of(0, STEPS) + watchdog(0), {"rank1.log": caught + watchdog(1)}):
        assert BAD not in said(verdict_on(tmp_path, files))


_STALLED = {row.name for row in load_rules().log if row.stalled and not (row.passing or row.last)}
MISMATCH = watchdog(0) + watchdog(1).replace("ALLREDUCE", "BROADCAST") + watchdog(2)
STALLS = {
    **{known.text: f"{known.text}\n" for known in KNOWN_LINES if known.rule in _STALLED},
    "calls that differ": MISMATCH,
    "a restart": watchdog(0) + watchdog(1) + torchrun({0: -6, 1: -6}),
    "an exception": of(0, raised(TIMED_OUT)) + of(1, raised(TIMED_OUT)),
}


@pytest.mark.parametrize(("name", "work"), combinations(STALLS, [STEPS, of(0, STEPS) + "UserWarning: slow\n"]))
def test_a_stall_that_work_follows_is_told_and_is_no_hang(tmp_path, name, work):
    stalled, went_on = (verdict_on(tmp_path, STEPS + STALLS[name] + after) for after in ("", work))
    assert stalled.state == "hung"
    assert (went_on.state, went_on.stalled_s, went_on.ended) == ("unknown", None, False)
    assert went_on.waits_in == stalled.waits_in and "logged more steps after this" in said(went_on)


def test_a_stall_after_more_work_is_the_last_word_again(tmp_path):
    assert verdict_on(tmp_path, watchdog(0) + STEPS + watchdog(0)).state == "hung"


def test_a_collective_that_was_outlived_is_not_said_to_be_pending(tmp_path):
    assert "logged more steps after this" in verdict_on(tmp_path, watchdog(0) + STEPS).summary


def test_a_death_that_work_follows_did_not_end_the_job(tmp_path):
    killed = "srun: error: n1: task 2: Killed\n"
    assert verdict_on(tmp_path, killed + STEPS).cause == "unknown"
    assert verdict_on(tmp_path, killed + STEPS + of(0, raised(CLOSED))).culprit.rank == 2


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```\n", "\n{}\n"])
def test_an_error_file_as_it_is_pasted(tmp_path, form):
    verdict = verdict_on(tmp_path, {"attempt_0/2/error.json": form.format(error_file(BAD, 1))})
    assert (verdict.culprit.rank, verdict.culprit.line) == (2, 30) and BAD in verdict.summary
