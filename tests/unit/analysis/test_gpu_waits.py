"""Waits for the GPU as they really look: beside busy service threads, with no native stack, and on any card."""

import pytest
from msgspec.structs import replace

from hangdoctor.analysis.job import gpu_load
from hangdoctor.analysis.pipeline import analyse, survey
from hangdoctor.model import OpenFile, Socket, Value
from hangdoctor.report.verdict import verdict_of
from tests.unit import changes
from tests.unit.gpu_jobs import (
    COLD,
    HOT,
    IDLE,
    IN_BACKWARD,
    IN_CUDA,
    MIG,
    ON_A_SOCKET,
    SPINS,
    UNSEEN_SPINNER,
    gist,
    gpu,
    native_thread,
    on_gpus,
    with_first_rank,
    with_thread,
)
from tests.unit.jobs import FUTEX, on, waiter

HUNG, NAMED = ("hung", "socket_wait", 1), ("unknown", "socket_wait", 1)
COMPUTES = native_thread("sgemm_kernel libopenblas.so.0", "?? libopenblas.so.0")
GB10_AT_WORK = gpu(96, watts=85, limit=None)


def behind_a_straggler(*threads, card=COLD, **more):
    return on_gpus(threads, [ON_A_SOCKET], gpus=[card, MIG if card is MIG else IDLE], **more)


def named(capture, name, position=1):
    return with_thread(capture, position, lambda thread: replace(thread, os_name=name))


@pytest.mark.parametrize("card", [COLD, MIG])
@pytest.mark.parametrize("main", [IN_CUDA, IN_BACKWARD])
@pytest.mark.parametrize(
    ("thread", "name"),
    [
        (native_thread("?? libnccl.so.2"), "python"),
        (
            native_thread("?? libmlx5.so.1", "?? libnccl-net.so", "?? libnccl.so.2", "?? libstdc++.so.6"),
            "pt_autograd_0",
        ),
        (native_thread("?? libcuda.so.1"), "python"),
        (native_thread("?? libtorch_cuda.so"), "NCCL Progress 0"),
        *(
            (UNSEEN_SPINNER, name)
            for name in ("pt_nccl_watchdg", "pt_gloo_runloop", "gloo_tcp_loop", "cuda00001400006")
        ),
    ],
)
def test_a_busy_service_thread_is_no_computation(card, main, thread, name):
    assert gist(named(behind_a_straggler(main, thread, card=card), name)) == HUNG


def test_backward_beside_real_computation_is_in_doubt():
    assert gist(behind_a_straggler(IN_BACKWARD, COMPUTES))[0] == "unknown"


@pytest.mark.parametrize(
    ("thread", "name", "mechanism"),
    [
        (native_thread("poll libc.so.6", "?? libcuda.so.1", state="S"), None, "idle"),
        (waiter(line=0, native=["poll libc.so.6", "?? libcuda.so.1"]), "cuda-EvtHandlr", "idle"),
        # Cut short, so it may have begun anywhere.
        (waiter(line=0, state="R", native=["sched_yield libc.so.6", "?? libcuda.so.1"]), None, "gpu"),
        (native_thread("?? libcuda.so.1", "?? libnccl.so.2", "?? libtorch_cpu.so"), "pt_autograd_0", "gpu"),
        (native_thread("bootstrapInit libnccl.so.2", "?? libnccl.so.2", state="S"), None, "rendezvous"),
        (IN_CUDA, "pt_nccl_watchdg", "gpu"),
    ],
)
def test_which_threads_in_libcuda_and_libnccl_wait(thread, name, mechanism):
    capture = named(on_gpus([waiter(call=FUTEX), thread], gpus=[COLD]), name)
    assert survey(capture).procs[0].threads[1].mechanism == mechanism


@pytest.mark.parametrize(
    ("threads", "card", "source", "expected"),
    [
        ([SPINS], COLD, None, HUNG),
        ([SPINS, UNSEEN_SPINNER], COLD, None, HUNG),
        ([SPINS, UNSEEN_SPINNER], gpu(watts=140, limit=350), None, HUNG),
        ([SPINS, UNSEEN_SPINNER], gpu(watts=152, limit=200), None, HUNG),
        ([IN_BACKWARD, UNSEEN_SPINNER, UNSEEN_SPINNER], COLD, None, HUNG),
        ([IN_BACKWARD, waiter(line=3, state="R"), UNSEEN_SPINNER], COLD, None, HUNG),
        ([SPINS, UNSEEN_SPINNER], MIG, "value = loss.item()", HUNG),
        ([IN_CUDA, UNSEEN_SPINNER], MIG, None, HUNG),
        # Nothing tells these from a long computation, which the other rank may be waiting for.
        ([SPINS], MIG, None, NAMED),
        ([SPINS, UNSEEN_SPINNER], MIG, None, NAMED),
        ([IN_BACKWARD, UNSEEN_SPINNER], MIG, None, NAMED),
        # These do compute.
        ([SPINS], IDLE, None, ("unknown", "unknown", 0)),
        ([waiter(state="R", has_gil=True)], COLD, None, ("unknown", "unknown", 0)),
        ([SPINS, COMPUTES], MIG, "value = (a @ b).sum().item()", ("unknown", "unknown", 0)),
    ],
)
def test_spins_that_do_not_yield(threads, card, source, expected):
    assert gist(behind_a_straggler(*threads, card=card, source=source)) == expected


@pytest.mark.parametrize("computing", [[SPINS], [waiter(call=FUTEX), UNSEEN_SPINNER]])
def test_a_rank_that_computes_unseen_is_not_taken_for_one_that_waits(computing):
    assert gist(on_gpus([IN_CUDA], computing, gpus=[MIG, MIG])) == ("unknown", "unknown", 1)


@pytest.mark.parametrize("seen_in", [0, 2, 4])
def test_a_spinner_with_a_share_of_a_core_is_seldom_caught_on_it(seen_in):
    def starved(thread):
        samples = (
            replace(sample, cpu_s=0.1 * index, queued_s=0.9 * index, native=sample.native if index == seen_in else None)
            for index, sample in enumerate(thread.samples)
        )
        return replace(thread, samples=tuple(samples))

    assert gist(with_thread(behind_a_straggler(IN_CUDA, card=MIG), 0, starved)) == HUNG


@pytest.mark.parametrize(
    ("card", "load"),
    [
        (gpu(watts=121, limit=700), "waiting"),
        (gpu(watts=140, limit=350), "waiting"),
        (gpu(watts=140, limit=350, traffic=9), "working"),
        (gpu(watts=140, limit=350, traffic=None), "working"),
        (gpu(watts=152, limit=200), "unclear"),
        (gpu(watts=630, limit=700), "working"),
        (gpu(watts=40, limit=70), "waiting"),
        (gpu(watts=69, limit=70), "unclear"),
        (gpu(watts=40, limit=70, traffic=30), "working"),
        (gpu(96, watts=18, limit=None), "waiting"),
        (GB10_AT_WORK, "unclear"),
        (gpu(watts=None), "unclear"),
        (gpu(watts=None, traffic=None), None),
        (gpu(watts=[98, 100, 103, 99, 101]), "waiting"),
        (gpu(watts=[80, 130, 85, 120, 90]), "unclear"),
        (gpu(traffic=[0, 0, 6, 0, 0]), "unclear"),
        (gpu([100, 100, 70, 100, 100]), "unclear"),
        # The wait began just before the capture: after a pause, or after work.
        (gpu([6, 100, 100, 100, 100]), "unclear"),
        (gpu(traffic=[55, 0, 0, 0, 0], watts=[350, 85, 85, 85, 85]), "unclear"),
        (gpu([100, 100, 100, 100, 6]), "working"),
        (gpu(traffic=[55, 0, 0, 55, 0]), "working"),
    ],
)
def test_what_a_cards_readings_say(card, load):
    assert gpu_load.load(card) == load
    state = "hung" if load in ("waiting", None) else "unknown"
    assert gist(on_gpus([IN_CUDA], gpus=[card]))[:2] == (state, "gpu_kernel")
    assert gist(on_gpus([IN_CUDA], [IN_CUDA], gpus=[COLD, card]))[0] == state
    assert (gist(behind_a_straggler(IN_CUDA, card=card)) == HUNG) == (load != "working")


@pytest.mark.parametrize("times", [1, 300])
def test_a_gpu_at_low_power_never_proves_an_endless_kernel(times):
    def stretched(record):
        return replace(record, samples=tuple(replace(sample, at_s=sample.at_s * times) for sample in record.samples))

    verdict = verdict_of(analyse(with_first_rank(on_gpus([IN_CUDA], gpus=[COLD]), stretched)))
    assert (verdict.state, verdict.proven, verdict.confidence) == ("hung", False, "medium")
    assert any(evidence.kind == "inferred" and "light kernels" in evidence.text for evidence in verdict.evidence)


def connection(port, number=0):
    socket = Socket("tcp", "connected", f"10.0.0.1:{port}", f"10.0.1.1:{1000 + number}")
    return OpenFile("socket", f"socket:[{100 + number}]", 100 + number, 100 + number, socket=socket)


def receiving(capture, per_port, **record):
    """Return the capture with connections that receive `per_port` bytes a second."""

    def sample(old):
        served = {port: rate * (old.index + 1) for port, rate in per_port.items()}
        return replace(old, socket_bytes=sum(served.values()), served_bytes=served)

    def changed(old):
        more = record | {"environment": old.environment | record.get("environment", {})}
        return replace(old, samples=tuple(map(sample, old.samples)), **more)

    return with_first_rank(capture, changed)


def hosting_the_store(told_by, per_port):
    store = waiter(line=0, wakes=True, call=on("epoll_pwait", connection(29500), connection(29500, 1)))
    capture = named(behind_a_straggler(IN_CUDA, store), "pt_tcpstore_uv" if told_by == "thread" else "python")
    record = {
        "port": {"environment": {"MASTER_PORT": "29500"}},
        "connections": {"files": tuple(connection(29500, at) for at in range(1000))},
    }
    return receiving(capture, per_port, **record.get(told_by, {}))


@pytest.mark.parametrize(
    ("told_by", "ranks"), [("thread", 1024), ("thread", 65536), ("port", 1024), ("port", 16384), ("connections", 1000)]
)
def test_the_stores_heartbeats_are_no_progress(told_by, ranks):
    assert gist(hosting_the_store(told_by, {29500: 32 * ranks})) == HUNG


@pytest.mark.parametrize("told_by", ["thread", "port", "connections"])
@pytest.mark.parametrize("per_port", [{29500: 32 * 1024, 40000: 100_000}, {29500: 50_000_000}])
def test_a_transfer_beside_the_heartbeats_is_progress(told_by, per_port):
    assert gist(hosting_the_store(told_by, per_port))[0] in ("progressing", "slow")


@pytest.mark.parametrize("main", [waiter(call=on("clock_nanosleep", timed=True, expires_s=1)), waiter(), IN_CUDA])
def test_a_light_loop_advances_where_the_kernel_counts_no_wake_ups(main):
    """As under gVisor, where CPU time moves in ticks of 10 ms and so may not move at all."""

    def sample(old):
        return replace(old, runs=None, cpu_s=0.0, values=(Value(0, "step", "int", number=2 + old.index),))

    assert gist(changes.each_sample(on_gpus([main], gpus=[HOT]), sample))[0] in ("progressing", "slow")
