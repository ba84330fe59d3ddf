"""What a report says in the terms of the job's own library."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.catalog import advice_rows
from hangdoctor.knowledge.names import is_step_counter
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Driver, OpenFile, Socket
from hangdoctor.observe.files.sources import describe_lines
from tests.support import recordings
from tests.unit.jobs import FUTEX, job, on, process, waiter
from tests.unit.recorded_jobs import FILE, call, done
from tests.unit.recorded_jobs import ranks as recorded

GETS = waiter("get queue.py", "wait threading.py", call=FUTEX)
C10D = "torch/distributed/distributed_c10d.py"


def advice(capture):
    return " | ".join(line.text for line in hangdoctor.diagnose(capture).advice)


def notes(capture):
    return [line.text for line in hangdoctor.diagnose(capture).evidence if line.kind == "note"]


def two_ranks(*frames, **more):
    """Return a job of two ranks that wait in the same call, on different lines."""
    return job(
        *(process(10 + rank, waiter(*frames, line=1 + rank, call=FUTEX, **more), rank=(rank, 2)) for rank in (0, 1))
    )


@pytest.mark.parametrize("name", ["step", "state.global_step", "engine.global_steps", "batch_idx", "self._num_yielded"])
def test_a_step(name):
    assert is_step_counter(name)


@pytest.mark.parametrize(
    "name", ["args.logging_first_step", "e.running_engine_step", "trainer.log_every_n_steps", "max_steps", "cfg.steps"]
)
def test_a_setting_is_no_step(name):
    assert not is_step_counter(name)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("on_trainer.gathers_on_the_main_process", "global_step 7"),
        ("on_lightning.saves_on_rank_zero", "global_step 12"),
        ("on_deepspeed.validates_on_rank_zero", "global_steps 4"),
    ],
)
def test_each_rank_has_its_trainers_step(name, step):
    assert [link.step for link in hangdoctor.diagnose(recordings.load(name)).chain] == [step, step]


def test_torch_users_are_told_its_variables():
    assert "TORCH_DISTRIBUTED_DEBUG" in advice(two_ranks(f"barrier {C10D}"))


@pytest.mark.parametrize(
    ("capture", "says"),
    [
        (two_ranks("sync_global_devices site-packages/jax/experimental/multihost_utils.py"), "jax.process_index()"),
        (two_ranks(native=["PMPI_Barrier libmpi.so.40"]), "mpirun"),
        (two_ranks("execute_model site-packages/vllm/v1/worker/gpu_worker.py", f"barrier {C10D}"), "the server"),
    ],
    ids=["jax", "mpi", "vllm"],
)
def test_others_are_not(capture, says):
    text = advice(capture)
    assert says in text
    assert "TORCH" not in text
    assert "checkpoint" not in text


def test_a_fork_after_tokenizers():
    forked = process(1, waiter(call=FUTEX, native=["? tokenizers.abi3.so"]), forked=True)
    assert "TOKENIZERS_PARALLELISM" in advice(job(forked))
    assert "TOKENIZERS_PARALLELISM" not in advice(job(process(1, waiter(call=FUTEX), forked=True)))


def test_a_full_queue_lacks_a_consumer():
    verdict = hangdoctor.diagnose(job(process(1, waiter("put queue.py", "wait threading.py", call=FUTEX))))
    text = " ".join([verdict.summary, *(line.text for line in (*verdict.evidence, *verdict.advice))])
    assert (verdict.cause, "consumer" in text, "feed" in text) == ("queue_starved", True, False)


def test_a_process_is_not_its_own_peer_to_check():
    out, back = (
        OpenFile("socket", f"socket:[{fd}]", fd, socket=Socket("tcp", "connected", *ends))
        for fd, ends in ((4, ("127.0.0.1:5", "127.0.0.1:80")), (5, ("127.0.0.1:80", "127.0.0.1:5")))
    )
    asks = waiter(call=on("recvfrom", out))
    assert "this same process" in advice(job(process(1, asks, files=(out, back))))
    assert "check that peer" in advice(job(process(1, asks, files=(out,))))


def test_only_a_job_on_gpus_hears_that_they_were_not_read():
    driver = Driver(absent="no NVIDIA driver")
    assert not notes(job(process(1, GETS), driver=driver))
    assert notes(job(process(1, GETS, libraries=("libcuda.so.1",)), driver=driver))


@pytest.mark.parametrize(
    ("name", "command", "shown"),
    [
        ("ray::Trainer.ru", ("ray::Trainer.run_epoch", ""), "ray::Trainer.run_epoch"),
        ("VLLM::EngineCor", ("VLLM::EngineCore",), "VLLM::EngineCore"),
        ("ffmpeg", ("ffmpeg7", "-i"), "ffmpeg"),
    ],
)
def test_a_title_is_whole(name, command, shown):
    record, threads = process(2, waiter(state="T"), parent=1, command=command, sample={"state": "T"})
    capture = job(process(1, waiter(call=on("wait4"))), (replace(record, name=name), threads))
    assert hangdoctor.diagnose(capture).summary.startswith(f"{shown} (pid 2) ")


def test_a_broken_chain_lists_what_else_stands_still():
    starved = waiter("get queue.py", "wait threading.py", line=5, call=FUTEX)
    assert notes(job(process(1, waiter(call=FUTEX), starved))) == [
        "also not advancing: thread 101, waiting in queue.get() at train.py:5"
    ]
    assert not notes(job(process(1, waiter(call=on("flock")), starved)))


@pytest.mark.parametrize(("age_s", "state"), [(60, "progressing"), (7200, "unknown")])
def test_a_compiler_is_at_work_but_not_for_ever(age_s, state):
    record, threads = process(2, waiter(line=0, state="R"), parent=1, age_s=age_s)
    compiler = replace(record, name="ptxas", python=None), threads
    verdict = hangdoctor.diagnose(job(process(1, waiter(call=on("wait4"))), compiler))
    assert (verdict.state, "is compiling" in verdict.summary) == (state, True)


def test_a_stopped_pool_that_owes_nothing_is_not_blamed():
    capture = recordings.load("on_inductor.worker_stopped")
    (host,) = capture.snapshots

    def without_backlog(sample):
        return replace(sample, values=tuple(value for value in sample.values if value.name != "self.pending_compiles"))

    def settled(thread):
        return replace(thread, samples=tuple(map(without_backlog, thread.samples)))

    processes = tuple(replace(record, threads=tuple(map(settled, record.threads))) for record in host.processes)
    assert hangdoctor.diagnose(replace(capture, snapshots=(replace(host, processes=processes),))).cause != "stopped"


def test_inductors_output_is_not_the_users_code():
    assert owner("/tmp/torchinductor_me/fe/cfeochryvwbo75tki2rg22y4vramwlxmyw4ieyedxlwizjile2ih.py") == "framework"
    assert owner("/home/me/ab/config.py") == "user"


SAVES = """def save():
    if rank != 0:
        return
    barrier()
def both():
    if rank == 0:
        barrier()
    else:
        barrier()
    barrier()
"""


def test_an_early_return_is_a_guard():
    after, plain = describe_lines(FILE, SAVES, {4, 10})
    assert (after.on_rank, after.guard.text, after.guard.after_exit) == (True, "if rank != 0:", True)
    assert (plain.on_rank, plain.guard) == (False, None)


def test_a_decorator_is_a_guard():
    (line,) = describe_lines(FILE, "@rank_zero_only\ndef report():\n    if due:\n        barrier()\n", {4})
    assert (line.on_rank, line.guard.text) == (True, "@rank_zero_only")


@pytest.mark.parametrize(("own", "theirs", "line"), [(4, 10, 4), (7, 9, 10)], ids=["stray", "in both branches"])
def test_an_earlier_call_that_put_a_rank_out_of_step(own, theirs, line):
    capture = recorded(
        [done(4, "barrier", line=theirs), call(5, line=10)],
        [done(4, "barrier", line=own), call(5, "broadcast", line=10)],
        sources=tuple(describe_lines(FILE, SAVES, {4, 7, 9, 10})),
    )
    assert hangdoctor.diagnose(capture).culprit.line == line


def test_all_advice_can_apply():
    for library in libraries.built_in():
        for cause in library.advice:
            for row in advice_rows(library, cause):
                assert row.now or row.fix
                assert pattern(row.frames) if row.frames else library.packages or row.on_amd
