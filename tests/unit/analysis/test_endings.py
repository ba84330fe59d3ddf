"""Every ending that the analysis can give is reached: by a recording, or by one of the captures made here."""

import ast
import re

import pytest
from msgspec.structs import replace

from hangdoctor.analysis.certificate.wakers import BY_MECHANISM
from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.pipeline import analyse
from hangdoctor.analysis.resolve.base import RESOLVERS
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.model import (
    Exit,
    FrameState,
    Gap,
    HeldSemaphore,
    History,
    LockWait,
    OpenFile,
    Silence,
    Socket,
    SystemCall,
)
from hangdoctor.report.verdict import verdict_of
from hangdoctor.report.wording.sentences import say, templates
from tests.support import recordings
from tests.support.harness import ROOT
from tests.unit import builder, changes, nccl_jobs, pool_jobs, process_jobs, server_jobs, worker_jobs
from tests.unit.jobs import FUTEX, SLEEP, job, on, pipe, process, waiter
from tests.unit.recorded_jobs import call, dumps
from tests.unit.recorded_jobs import ranks as recorded

C10D = "torch/distributed/distributed_c10d.py"
FILE = OpenFile("file", "/data/shard", 5, filesystem="nfs")
LISTENER = OpenFile("socket", "socket:[1]", 3, socket=Socket("tcp", "listening", "0.0.0.0:80"))
CLIENT = OpenFile("socket", "socket:[2]", 4, socket=Socket("tcp", "connected", "10.0.0.1:80", "10.0.0.2:5"))
DENIED = Gap("denied", "stacks and memory", "there is no right to trace it", pid=2)
LOCAL = {"MASTER_ADDR": "localhost"}
FOR_EVER = "while True:\n    {}\n    time.sleep(1)"

COMPUTES = waiter(line=0, state="R")
WORKS = waiter(line=9, state="R", counts=True)
AWAITS_CHILD = waiter(call=on("wait4"))
POLLS_IN_A_CALL = waiter("run sched.py", call=SLEEP, wakes=True, frame_states=(FrameState(0, "<module>"),))
GETS = waiter("get queue.py", "wait threading.py", call=FUTEX)
IDLE_WORKER = waiter("worker multiprocessing/pool.py", "__enter__ multiprocessing/synchronize.py", call=FUTEX)
IDLE_LOADER = waiter("_worker_loop torch/utils/data/_utils/worker.py", "get multiprocessing/queues.py", call=FUTEX)
AWAITS_POOL = waiter("get multiprocessing/pool.py", "wait threading.py", call=FUTEX)
AWAITS_BATCH = waiter("_try_get_data torch/utils/data/dataloader.py", call=FUTEX)
AGENT = "launch_agent torch/distributed/launcher/api.py", "_rendezvous torch/distributed/elastic/agent/server/api.py"
AWAITS_WANDB = "run wandb/sdk/lib/asyncio_manager.py", "result concurrent/futures/_base.py", "wait threading.py"
WANDB_LOOP = waiter(
    "_main wandb/sdk/lib/asyncio_manager.py", "run_forever asyncio/base_events.py", call=on("epoll_wait")
)
OPENMP = waiter(call=FUTEX, native=["gomp_barrier_wait libgomp.so.1"])


def ranks(*calls, size=None, lines=(1, 1, 1), **record):
    size = size or len(calls)
    return [
        process(10 + rank, waiter(f"{name} {C10D}", line=lines[rank], call=FUTEX), rank=(rank, size), **record)
        for rank, name in enumerate(calls)
    ]


def alone(*threads, log=(), source=None, **record):
    return job(process(1, *threads, **record), log=log, source=source)


def once(capture):
    (host,) = capture.snapshots
    (record,) = host.processes
    threads = tuple(replace(thread, samples=thread.samples[:1]) for thread in record.threads)
    return replace(capture, snapshots=(replace(host, processes=(replace(record, threads=threads, samples=()),)),))


def pasted(thread):
    return once(job(process(1, thread), live=False))


# By its key in report/wording/templates/: a capture, and its state and cause.
BUILT = {
    "no_process": (job(), "unknown", "unknown"),
    "unexplained": (alone(waiter(call=FUTEX)), "hung", "unknown"),
    "all_leaving": (alone(waiter(call=SLEEP, native=["ompi_mpi_finalize libmpi.so.40"])), "unknown", "unknown"),
    "awaits_helper": (alone(waiter(*AWAITS_WANDB, call=FUTEX), WANDB_LOOP), "unknown", "unknown"),
    "pool_left_at_fork": (alone(waiter(*AWAITS_WANDB, call=FUTEX), forked=True), "hung", "lock_abandoned"),
    "own_native_lock": (
        alone(waiter(call=FUTEX, lock=LockWait("mutex", 7, 1), native=["exec_blas libopenblas.so.0"])),
        "hung",
        "lock_cycle",
    ),
    "child_gone": (process_jobs.keeps_its_own_writing_end(), "hung", "queue_starved"),
    "pipe_inherited": (process_jobs.worker_has_the_writing_end(), "hung", "queue_starved"),
    "stopped_writing": (process_jobs.sets_the_terminal(background_group=2), "hung", "stopped"),
    "unread_wait": (alone(waiter()), "unknown", "unknown"),
    "uninterruptible": (alone(waiter(state="D")), "unknown", "unknown"),
    "native_beside_computing": (alone(waiter(call=FUTEX), COMPUTES), "unknown", "unknown"),
    "sharer_unread": (
        job(
            process(
                1,
                waiter(call=FUTEX, lock=LockWait("semaphore", 5)),
                sample={"semaphores": (HeldSemaphore(5, 1, True),)},
            ),
            process(2, waiter(line=0), parent=1),
            gaps=(DENIED,),
        ),
        "unknown",
        "unknown",
    ),
    "was_running": (once(job(process(1, waiter(state="R", has_gil=True)))), "unknown", "unknown"),
    "loops": (pasted(waiter(state="R", has_gil=True)), "unknown", "busy_loop"),
    "shown_defunct": (once(job(process(1, waiter(state="Z"), exit=Exit(0, 1)), live=False)), "unknown", "zombie"),
    "no_known_wait": (pasted(waiter()), "unknown", "unknown"),
    "feeder_unseen": (pasted(GETS), "unknown", "queue_starved"),
    "consumer_unseen": (pasted(waiter("put queue.py", "wait threading.py")), "unknown", "queue_starved"),
    "was_in_native_code": (pasted(waiter(state="R")), "unknown", "unknown"),
    "spins_on": (alone(waiter(state="R", native=["pthread_spin_lock libc.so.6"])), "hung", "busy_loop"),
    "frozen": (alone(waiter(), sample={"frozen": True}), "hung", "stopped"),
    "traced": (alone(waiter(state="t"), sample={"state": "t", "tracer": 7}), "hung", "stopped"),
    "vanished": (alone(waiter(), vanished=True), "unknown", "unknown"),
    "uncollected": (alone(waiter(state="Z"), exit=Exit(0, 1)), "unknown", "zombie"),
    "ended": (
        job(
            process(1, waiter(call=on("flock", FILE))),
            process(2, waiter(state="Z"), parent=1, exit=Exit(1, 2), files=(replace(FILE, locked=True),)),
        ),
        "hung",
        "child_died",
    ),
    "idle": (alone(waiter(call=on("accept"))), "idle", None),
    "orphan": (alone(IDLE_WORKER), "hung", "queue_starved"),
    "nobody_sends": (job(process(1, AWAITS_CHILD), process(2, IDLE_WORKER, parent=1)), "hung", "queue_starved"),
    "coroutines_starved": (
        alone(waiter("run_forever asyncio/base_events.py", call=on("epoll_wait", timed=False))),
        "hung",
        "queue_starved",
    ),
    "awaits_next_request": (
        alone(waiter("join threading.py", call=FUTEX), waiter(call=on("recvfrom", CLIENT)), files=(LISTENER, CLIENT)),
        "idle",
        None,
    ),
    "sleeps": (alone(waiter(call=SystemCall("nanosleep", timed=True))), "unknown", "sleeping"),
    "sleeps_until_signal": (alone(waiter(call=on("pause"))), "hung", "sleeping"),
    "polls_in_call": (alone(POLLS_IN_A_CALL, source="loop.run()"), "hung", "sleeping"),
    "no_way_out": (builder.capture(FOR_EVER.format("pass"), builder.thread([3])), "hung", "sleeping"),
    "idle_or_stuck": (builder.capture(FOR_EVER.format("work()"), builder.thread([3])), "unknown", "sleeping"),
    "between_rounds": (builder.capture(FOR_EVER.format("sync()"), builder.thread([3], wakes=False)), "idle", None),
    "waits_beside_work": (job(process(1, GETS), process(2, AWAITS_CHILD, WORKS, parent=1)), "unknown", "queue_starved"),
    "no_writer": (alone(waiter(call=on("read", pipe(1)))), "hung", "queue_starved"),
    "both_receive": (
        job(
            process(1, waiter(call=on("read", pipe(1))), files=(pipe(1), pipe(2, True))),
            process(2, waiter(call=on("read", pipe(2))), files=(pipe(1, True), pipe(2))),
        ),
        "hung",
        "queue_starved",
    ),
    "storage": (alone(waiter(state="D", call=on("read", FILE))), "hung", "storage_stall"),
    "slow_storage": (alone(waiter(state="D", call=on("read", FILE), counts=True)), "slow", "storage_stall"),
    "event_loop": (alone(waiter(call=on("epoll_wait", timed=True))), "unknown", "sleeping"),
    "child_unseen": (alone(AWAITS_CHILD), "unknown", "unknown"),
    "child_failed": (alone(AWAITS_POOL, log=["Process Worker-1:", "ValueError: bad"]), "hung", "child_died"),
    "pool_thread_failed": (
        job(process(1, AWAITS_POOL), process(2, IDLE_WORKER, parent=1), log=["Exception in thread T:", "TypeError: x"]),
        "hung",
        "queue_starved",
    ),
    "batch_lost": (job(process(1, AWAITS_BATCH), process(2, IDLE_LOADER, parent=1)), "hung", "queue_starved"),
    "exit_awaits_a_child": (
        alone(waiter("_exit_function multiprocessing/util.py", call=on("wait4"))),
        "unknown",
        "exit_blocked",
    ),
    "exit_awaits_a_thread": (alone(waiter("_shutdown threading.py", call=FUTEX)), "hung", "exit_blocked"),
    "broken_by_fork": (alone(OPENMP, forked=True), "hung", "lock_abandoned"),
    "pool_beside_computing": (alone(OPENMP, COMPUTES), "unknown", "unknown"),
    "driver": (alone(waiter(call=on("ioctl", OpenFile("device", "/dev/nvidia0")))), "hung", "driver_stall"),
    "gpu_beside_computing": (
        alone(waiter(state="R", native=["cuCtxSynchronize libcuda.so.1"]), COMPUTES),
        "unknown",
        "unknown",
    ),
    "peers_not_come": (alone(waiter(*AGENT, call=FUTEX)), "hung", "rendezvous"),
    "never_formed": (job(*ranks("init_process_group", size=2)), "hung", "rendezvous"),
    "still_forming": (job(*ranks("init_process_group", "init_process_group")), "hung", "rendezvous"),
    "unmatched_half": (job(*ranks("recv", "recv")), "hung", "rank_mismatch"),
    "other_call": (job(*ranks("barrier", "all_reduce")), "hung", "rank_mismatch"),
    "other_place": (job(*ranks("barrier", "barrier", lines=(1, 2))), "hung", "rank_mismatch"),
    "unequal_totals": (
        recorded([call(5, "all_to_all", elements=(9, 4))], [call(5, "all_to_all")]),
        "hung",
        "rank_mismatch",
    ),
    "groups_cross": (recorded([call(5)], [call(1, group="a")], groups={"a": (0, 1)}), "hung", "rank_mismatch"),
    "transfers_cross": (recorded([call(1, "recv 0<-1")], [call(1, "recv 1<-0")]), "hung", "rank_mismatch"),
    "never_queued": (dumps([call(5)], []), "unknown", "unknown"),
    "left_behind": (recorded([call(5), call(9)], [call(9)]), "hung", "unknown"),
    "not_started": (recorded([call(5)], [call(5, started=True)]), "hung", "gpu_kernel"),
    "pending": (recorded([call(5)], None), "hung", "unknown"),
    "transport": (recorded([call(5)], [call(5)]), "hung", "transport"),
    "ranks_unseen": (job(*ranks("barrier", size=2)), "hung", "unknown"),
    "ranks_gone": (
        job(process(1, AWAITS_CHILD), *ranks("barrier", "barrier", size=3, parent=1, environment=LOCAL)),
        "hung",
        "rank_exited",
    ),
    "host_silent": (
        job(*ranks("barrier", size=2), silent_hosts=[Gap("unreachable", "its ranks", "no answer", "other")]),
        "hung",
        "unknown",
    ),
    "rank_idle": (
        job(*ranks("barrier", size=2), process(11, waiter(call=on("accept")), rank=(1, 2))),
        "hung",
        "rank_mismatch",
    ),
}


BUILT |= pool_jobs.ENDINGS | nccl_jobs.ENDINGS | worker_jobs.ENDINGS | server_jobs.ENDINGS
(UNDER_GVISOR,) = changes.as_under_gvisor(recordings.load("tasks.protocol_server_never_answers"))
BUILT["connections_unread"] = UNDER_GVISOR, "unknown", "unknown"
BUILT |= {
    key: (replace(alone(WORKS), history=History(trigger, 30)), "unknown", "unknown")
    for key, trigger in (("step_stands", "step"), ("collective_expires", "collective"))
}
BUILT |= {
    key: (replace(alone(GETS), history=History("silence", 30, silence=Silence("beat", 30, seen))), "unknown", "unknown")
    for key, seen in (("silence_alone", True), ("never_declared", False))
}


def keys_in(value):
    if isinstance(value, Fact):
        yield value.key
        for inner in value.values.values():
            yield from keys_in(inner)


@pytest.mark.parametrize("key", BUILT)
def test_ending(key):
    capture, state, cause = BUILT[key]
    verdict = verdict_of(analysis := analyse(capture))
    assert (analysis.chain.end.reason.key, verdict.state, verdict.cause) == (f"end.{key}", state, cause), (
        verdict.summary
    )


def test_every_ending_is_reached():
    analyses = map(recordings.analysis_of, recordings.names())
    reached = {key for analysis in analyses for key in keys_in(analysis.chain.end.reason)}
    assert {key for key in templates() if key.startswith("end.")} - reached - {f"end.{key}" for key in BUILT} == set()


def test_the_code_and_the_sentences_have_the_same_keys():
    tables = "|".join({key.partition(".")[0] for key in templates()})
    files = [*(ROOT / "hangdoctor/analysis").rglob("*.py"), ROOT / "hangdoctor/report/advice/next_steps.py"]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assert {text for text in texts if re.fullmatch(rf"({tables})\.\w+", text)} == set(templates())


def test_every_mechanism_has_a_resolver_and_wakers():
    assert RESOLVERS.keys() == BY_MECHANISM.keys() == MECHANISMS.keys()


def test_a_large_step_is_written_out():
    moved = Fact("motion.went", {"name": "step", "first": 12345678, "last": 12345679, "rate": None})
    assert say(moved) == "step went from 12345678 to 12345679"


def test_the_jobs_text_is_not_a_template():
    assert say(Fact("thing.file", {"path": "/a/{path}{0.x}", "on": None})) == "/a/{path}{0.x}"
