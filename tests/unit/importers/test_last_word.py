"""A log is hung only where a stall is its last word, but for what follows from it."""

import random

import pytest

import hangdoctor
from hangdoctor.importers import thinning
from hangdoctor.knowledge.rules import load_rules
from tests.support.logs import KNOWN_LINES, STEPS, loaded, said
from tests.support.pastes import gpu_table
from tests.support.thorough import combinations, sampled
from tests.unit.importers.test_dead_jobs import CLOSED, MISMATCH, TIMED_OUT, of, raised, torchrun, watchdog

ROWS = {row.name: row for row in load_rules().log if row.stalled}
XID = "NVRM: Xid (PCI:0000:17:00): 79, pid=7, name=python, GPU has fallen off the bus.\n"
LINES = {known.rule: known.text for known in KNOWN_LINES if known.rule in ROWS} | {
    "prompt": "Overwrite the run? [y/N]",
    "prompt.wandb": "wandb: Enter your choice:",
    "gpu.lost": "Unable to determine the device handle for GPU0000:17:00.0: Unknown Error",
    "cuda.launch_timeout": "CUDA error: the launch timed out and was terminated",
    "horovod.stall": "grad_3 [ready ranks: 0, 2]",
    "jax.register": "Stopping coordination service as cluster registration failed",
    "nfs.silent": "nfs: server filer not responding, still trying",
    "kernel.blocked": "INFO: task python:9 blocked for more than 120 seconds.",
    "trtllm.hang": "Hang detected after 300 seconds.",
    "sglang.watchdog": "Watchdog timeout (self.watchdog_timeout=300)",
    "c10d.fingerprint": "Detected mismatch between collectives on ranks.",
    "gloo.timeout": TIMED_OUT,
    "nccl.monitor": "ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    "nccl.heartbeat": "Heartbeat monitor timed out! Process will be terminated",
    "loader.timeout": "RuntimeError: DataLoader timed out after 30 seconds",
    "elastic.exit_barrier": "Error waiting on exit barrier. Elapsed: 300.1 seconds",
    "vllm.stalled": "Avg generation throughput: 0.0 tokens/s, Running: 2 reqs",
}
STALLS = {name: f"{line}\n" for name, line in LINES.items()} | {
    "an Xid": XID,
    "a table's fault": gpu_table((380, 40200, 100, "python")).replace("100%", "ERR!") + "\n",
    "calls that differ": MISMATCH,
    "calls in other words": MISMATCH.replace("Watchdog caught collective", "slow").replace("ran for", "took"),
}
PROBE = 'INFO:     10.0.0.1:5 - "GET /health HTTP/1.1" 200 OK\n'
DUMP = (
    'Process 7: python train.py\nThread 7 (idle): "MainThread"\n    wait (threading.py:9)\n    <module> (train.py:3)\n'
)
LOCALS = DUMP + "        Locals:\n            step: 4\n"
CONSEQUENCES = [
    PROBE,
    DUMP,
    LOCALS,
    raised(CLOSED),
    raised(CLOSED).replace("    step()\n", "    step(\n        batch,\n    ...<2 lines>...\n    )\n"),
    raised("KeyboardInterrupt"),
    torchrun({0: -6, 1: -15}, [1]),
    "terminate called after throwing an instance of 'c10::Error'\nAborted (core dumped)\n",
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n",
    "srun: error: n1: task 0: Aborted\nsrun: Terminating StepId=7.0\n",
    '"echo 0 > /proc/sys/kernel/hung_task_timeout_secs" disables this message.\nCall Trace:\n schedule+0x2e/0xd0\n',
]
WORDS = ["ok", "saved", "waiting", "error", "timeout", "retry", "shard", "resumed", "loss", "failed", "x7"]
WORDS += ["完成", "fertig"]
FORMS = [
    "{word}",
    "{word} {other} {n}",
    "[rank{n}]: {word} {other}",
    "2025-01-01 10:00:00,1 WARNING {word}: {other}",
    '{{"{word}": {n}}}',
    "{word}: {n}",
    "time: {n}.5 {word}",
    "{n}.25 0.{n}",
    "| {word} | {n} |",
    "....",
    " {n}0%|##   | {n}/10 [00:01<00:09]",
    "{word} 1: {n}0%|#| {n}/10 [00:01<00:09, loss=1]\r",
    "Process {n}: {word}",
    "rank {n} {word}",
    "from {word} {other}",
    "srun: {word} {other}",
    "host:1:1 [0] NCCL INFO {word} {other}",
    "I0101 10:00:00.000000 9 torch/distributed/elastic/agent/server/api.py:9] {word} {other}",
    'INFO:     10.0.0.1:5 - "POST /{word} HTTP/1.1" 200 OK',
]


def verdict_on(folder, files):
    return hangdoctor.diagnose(loaded(folder, files))


def ordinary(chance, form):
    return form.format(word=chance.choice(WORDS), other=chance.choice(WORDS), n=chance.randint(1, 9)) + "\n"


def consequences(chance):
    return "".join(chance.choices(CONSEQUENCES, k=chance.randint(0, 3)))


def test_every_row_that_shows_a_stall_has_a_line():
    assert LINES.keys() == ROWS.keys()


@pytest.mark.parametrize(("name", "form"), combinations(STALLS, FORMS))
def test_any_other_text_after_a_stall_takes_hung_away(tmp_path, name, form):
    chance = random.Random(name + form)
    text = STEPS + STALLS[name] + consequences(chance) + ordinary(chance, form) + consequences(chance)
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state != "hung", verdict.stalled_s) == (True, None), text


@pytest.mark.parametrize("name", sorted(STALLS.keys() - {"calls in other words"}))
def test_a_stall_that_only_its_consequences_follow_is_hung(tmp_path, name):
    chance = random.Random(name)
    for _ in sampled(range(6), 6):
        before = "".join(ordinary(chance, form) for form in chance.sample(FORMS, 3))
        text = before + STALLS[name] * chance.randint(1, 2) + consequences(chance)
        if name != "prompt" or text.endswith(STALLS[name]):
            assert verdict_on(tmp_path, text).state == "hung", text


WITH_A_RANK = {
    "the rank that did not time out": of(0, raised(TIMED_OUT))
    + of(2, raised(TIMED_OUT))
    + torchrun({0: 1, 2: 1, 1: -15}, [1]),
    "the rank that is absent": watchdog(0) + watchdog(1) + watchdog(3),
}
REPORTED = {name: text for name, text in (STALLS | WITH_A_RANK).items() if name != "prompt"}


@pytest.mark.parametrize("name", sampled(REPORTED, 3))
def test_the_cause_rank_and_wait_are_still_reported(tmp_path, name):
    last, not_last = (verdict_on(tmp_path, REPORTED[name] + after) for after in ("", "tidying up\n"))
    assert (last.cause, last.waits_in, last.culprit.rank) == (not_last.cause, not_last.waits_in, not_last.culprit.rank)
    assert not_last.state == "unknown" and "the log continues after that, to `tidying up`" in said(not_last)


@pytest.mark.parametrize("stall", [watchdog(0), XID])
@pytest.mark.parametrize("long_characters", [0, 1 << 20])
def test_a_flood_of_probes_hides_neither_the_work_nor_the_stall(tmp_path, monkeypatch, stall, long_characters):
    monkeypatch.setattr(thinning, "_LONG_CHARACTERS", long_characters)
    work = "".join(f"wrote part {n}\n" for n in range(600))
    assert verdict_on(tmp_path, stall + work + PROBE * 900).state == "unknown"
    assert verdict_on(tmp_path, work + stall + PROBE * 900).state == "hung"


def test_an_xid_that_is_lifted_is_other_text(tmp_path):
    lifted = "NVRM: Xid (PCI:0000:17:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
    assert verdict_on(tmp_path, XID + lifted).state == "unknown"


NOTICED = "failed (exitcode: -6) local_rank: 0 (pid: 100) of binary: python\n"
FILES = {
    "every rank stalls": ({"rank0.log": STEPS + watchdog(0), "rank1.log": STEPS + watchdog(1)}, "hung"),
    "another rank loses its peer": ({"rank0.log": watchdog(0), "rank1.log": STEPS + raised(CLOSED)}, "hung"),
    "beside a stack": ({"job.log": watchdog(0), "stack.txt": DUMP}, "hung"),
    "another rank may be later": ({"rank0.log": STEPS, "rank1.log": watchdog(1)}, "unknown"),
    "another rank goes on from it": ({"rank0.log": watchdog(0) + "on we go\n", "rank1.log": watchdog(1)}, "unknown"),
    "the output of a job that is over": ({"job.out": STEPS, "job.err": watchdog(0) + torchrun({0: -6})}, "hung"),
    "the output of a job that may restart": ({"job.out": STEPS, "job.err": watchdog(0) + NOTICED}, "unknown"),
    "an Xid of any age": ({"job.log": STEPS, "dmesg.txt": XID}, "unknown"),
    "a worker's folder": ({"attempt_0/0/stdout.log": STEPS, "attempt_0/0/stderr.log": raised(TIMED_OUT)}, "hung"),
    "a later attempt": ({"attempt_0/0/stderr.log": raised(TIMED_OUT), "attempt_1/0/stderr.log": ""}, "unknown"),
    "an earlier attempt": ({"attempt_0/0/stdout.log": STEPS, "attempt_1/0/stderr.log": watchdog(0)}, "hung"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_stall_that_ends_one_of_several_files(tmp_path, name):
    files, state = FILES[name]
    assert verdict_on(tmp_path, files).state == state


@pytest.mark.parametrize(
    ("stall", "state"), [(STALLS["nfs.silent"], "unknown"), (STALLS["vllm.stalled"], "unknown"), (watchdog(0), "hung")]
)
def test_an_unknown_exception_follows_only_from_a_stall_that_ends_the_job(tmp_path, stall, state):
    assert verdict_on(tmp_path, stall + raised("ValueError: sample 7 has no label")).state == state
