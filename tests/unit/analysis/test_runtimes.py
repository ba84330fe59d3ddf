"""Waits inside MPI, executors and services, in the forms that no recording has."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.pipeline import survey
from hangdoctor.model import RankState
from tests.unit.jobs import FUTEX, job, on, process, waiter

PROGRESS = "opal_progress libopen-pal.so.40"
INITIALIZES = waiter("initialize jax/_src/distributed.py", call=FUTEX)


def in_mpi(*native):
    return waiter(state="R", native=native)


def verdict_of(*processes, **more):
    verdict = hangdoctor.diagnose(job(*processes, **more))
    return verdict.state, verdict.cause


def two_ranks(first, second, source=None):
    return verdict_of(process(1, first, rank=(0, 2)), process(2, second, rank=(1, 2)), source=source)


def test_one_pickled_call_is_no_mismatch_although_its_ranks_are_in_different_mpi_calls():
    probes, sends = in_mpi(PROGRESS, "PMPI_Mprobe libmpi.so.40"), in_mpi(PROGRESS, "PMPI_Send libmpi.so.40")
    assert two_ranks(probes, sends, "comm.allreduce(loss)") == ("hung", "unknown")


@pytest.mark.parametrize(("call", "cause"), [("Send", "rank_mismatch"), ("Sendrecv", "unknown")])
def test_only_half_of_an_exchange_lacks_its_other_half(call, cause):
    assert two_ranks(in_mpi(PROGRESS), in_mpi(PROGRESS), f"comm.{call}(halo, peer)") == ("hung", cause)


def test_a_rank_that_copies_beneath_the_progress_engine_advances():
    copies = in_mpi("opal_convertor_unpack libopen-pal.so.40", PROGRESS, "PMPI_Bcast libmpi.so.40")
    assert two_ranks(copies, in_mpi(PROGRESS)) == ("progressing", None)


def test_a_call_that_does_not_block_is_no_wait():
    tests = in_mpi(PROGRESS, "PMPI_Test libmpi.so.40")
    assert two_ranks(tests, tests)[0] == "unknown"


@pytest.mark.parametrize(("port", "says"), [(1234, "rank 2 did not join"), (4321, "looks for the process group at")])
def test_the_coordinator_may_call_itself_by_another_name(port, says):
    states = [RankState("jax", 0, 3, "localhost:1234"), RankState("jax", 1, 3, f"node0:{port}")]
    capture = job(*(process(1 + state.rank, INITIALIZES, rank_state=state) for state in states))
    assert says in hangdoctor.diagnose(capture).summary


@pytest.mark.parametrize(("share", "state"), [(0, "hung"), (0.02, "unknown")])
def test_work_that_is_spread_thinly_over_a_pool_is_no_hang(share, state):
    capture = job(process(1, waiter(call=FUTEX), *[waiter(line=0, call=FUTEX)] * 16))
    (host,) = capture.snapshots
    main, *pool = host.processes[0].threads
    samples = tuple(replace(sample, cpu_s=share * sample.index) for sample in pool[0].samples)
    pool = [replace(thread, samples=samples) for thread in pool]
    host = replace(host, processes=(replace(host.processes[0], threads=(main, *pool)),))
    assert hangdoctor.diagnose(replace(capture, snapshots=(host,))).state == state


@pytest.mark.parametrize(("has_own_pool", "cause"), [(False, "lock_abandoned"), (True, "unknown")])
def test_a_pool_is_lost_only_if_the_child_has_none(has_own_pool, cause):
    native = ["?? tokenizers.abi3.so"]
    pool, waits = waiter(line=0, call=FUTEX, native=native), waiter(call=FUTEX, native=native)
    other = pool if has_own_pool else waiter(line=0, call=FUTEX, native=["?? libjemalloc.so"])
    parent = process(1, waiter(call=on("wait4")), pool)
    assert verdict_of(parent, process(2, waits, other, parent=1, forked=True)) == ("hung", cause)


def test_a_worker_of_datasets_that_waits_for_arrows_threads_is_not_idle():
    polls = waiter("iflatmap_unordered datasets/utils/py_utils.py", "wait threading.py", call=FUTEX)
    reads = waiter("worker multiprocess/pool.py", "_write_generator_to_queue datasets/utils/py_utils.py", call=FUTEX)
    worker = process(2, reads, waiter(line=0, state="R"), parent=1)
    assert verdict_of(process(1, polls), worker) == ("unknown", "unknown")


@pytest.mark.parametrize(("compiler_state", "state"), [("R", "unknown"), ("S", "hung")])
def test_an_executor_may_wait_for_its_compiler(compiler_state, state):
    record, threads = process(2, waiter(line=0, state=compiler_state), parent=1)
    jitted = process(1, waiter(call=FUTEX, native=["?? libjax_common.so"]))
    assert verdict_of(jitted, (replace(record, python=None), threads)) == (state, "unknown")


@pytest.mark.parametrize(("python", "is_helper"), [(None, True), ("3.11", False)])
def test_what_a_helper_starts_is_a_helper_unless_it_is_python(python, is_helper):
    record, threads = process(3, waiter(call=FUTEX), parent=2)
    profiler = process(2, waiter(line=0, call=on("wait4")), parent=1, command=("py-spy", "record"))
    capture = job(process(1, waiter(call=on("wait4"))), profiler, (replace(record, python=python), threads))
    assert ("helper" in survey(capture).procs[2].roles) == is_helper
