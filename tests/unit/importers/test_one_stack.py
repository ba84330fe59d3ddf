"""What one pasted stack shows if the job is hung, and what it does not."""

import pytest

from tests.support.pastes import IN_ALL_REDUCE, diagnosed_text, py_spy

MAIN = "<module> (train.py:90)"
IN_A_MODEL = "forward (model.py:20)", "_call_impl (torch/nn/modules/module.py:1750)", MAIN
IN_A_WORKER = "_worker_loop (torch/utils/data/_utils/worker.py:349)", "_launch (multiprocessing/popen_fork.py:71)", MAIN
GET = "wait (threading.py:320)", "get (queue.py:171)", MAIN


def gdb(*functions):
    return "".join(
        f"#{at}  0x00007f00000{at}0000 in {name} () from /lib/libx.so\n" for at, name in enumerate(functions)
    )


@pytest.mark.parametrize(
    ("frames", "state", "waits_in", "cause"),
    [
        (("decode (flashinfer/decode.py:9)", MAIN), "active", "gpu", "gpu_kernel"),
        (("__call__ (triton/backends/nvidia/driver.py:9)", MAIN), "active+gil", "gpu", "gpu_kernel"),
        (("apply (vllm/model_executor/layers/linear.py:9)", MAIN), "idle", "gpu", "gpu_kernel"),
        (IN_A_MODEL, "active", "gpu", "gpu_kernel"),
        (("has_overflow (deepspeed/runtime/zero/stage3.py:9)", MAIN), "active", "gpu", "unknown"),
        (("_pad_across_processes (transformers/trainer.py:9)", MAIN), "active", "gpu", "unknown"),
        (IN_A_MODEL, "active+gil", "none", "busy_loop"),
        (("schedule (vllm/v1/core/sched/scheduler.py:9)", MAIN), "active+gil", "none", "busy_loop"),
        (IN_A_MODEL, "idle", "none", "unknown"),
        (("svd (numpy/linalg/_linalg.py:9)", *IN_A_MODEL), "active", "none", "unknown"),
        (("parse (tool.py:9)", MAIN), "active", "none", "unknown"),
        (("build (flashinfer/jit/core.py:9)", MAIN), "idle", "none", "unknown"),
        ((*IN_A_MODEL[:2], *IN_A_WORKER), "active", "dataloader", "unknown"),
    ],
)
def test_a_thread_with_no_known_wait(tmp_path, frames, state, waits_in, cause):
    verdict = diagnosed_text(tmp_path, py_spy(7, *frames, state=state))
    assert (verdict.state, verdict.waits_in, verdict.cause, verdict.confidence) == ("unknown", waits_in, cause, "low")


def test_a_model_that_moves_between_dumps_is_at_work(tmp_path):
    dumps = (py_spy(7, f"decode (flashinfer/decode.py:{line})", f"<module> (train.py:{line})") for line in (9, 20, 31))
    assert diagnosed_text(tmp_path, "".join(dumps)).state == "progressing"


def test_a_logged_cause_outranks_a_loop_that_was_only_guessed(tmp_path):
    text = py_spy(7, "poll (cache.py:9)", MAIN, state="active+gil") + "Lock 14 not acquired on /cache/a.lock\n"
    assert diagnosed_text(tmp_path, text).cause == "file_lock"


@pytest.mark.parametrize(
    ("outer", "cause"),
    [(("__run_exit_handlers", "exit"), "exit_blocked"), (("Py_FinalizeEx",), "exit_blocked"), (("run",), "unknown")],
)
@pytest.mark.parametrize("inner", ["pthread_cond_wait", "futex_wait"])
def test_a_native_pool_at_exit(tmp_path, inner, outer, cause):
    assert diagnosed_text(tmp_path, gdb(inner, "Pool::~Pool", *outer, "main")).cause == cause


@pytest.mark.parametrize(("outer", "cause"), [(IN_A_WORKER, "lock_abandoned"), ((MAIN,), "unknown")])
def test_a_native_pool_after_a_fork(tmp_path, outer, cause):
    frames = "pthread_cond_wait (libc.so.6)", "Pool::run (libimage.so)", "load (data.py:9)", *outer
    assert diagnosed_text(tmp_path, py_spy(7, *frames, state="idle")).cause == cause


@pytest.mark.parametrize("frames", [GET, ("wait (threading.py:320)", "put (queue.py:140)", MAIN)])
def test_a_paste_never_shows_that_nobody_will_come(tmp_path, frames):
    verdict = diagnosed_text(tmp_path, py_spy(7, *frames, state="idle"))
    assert verdict.cause == "queue_starved" and "does not show" in verdict.summary and "nobody" not in verdict.summary


@pytest.mark.parametrize("caller", ["shutdown (concurrent/futures/thread.py:229)", "stop (app.py:5)"])
def test_a_guess_makes_no_cycle_with_a_join(tmp_path, caller):
    text = py_spy(7, "join (threading.py:1089)", caller, MAIN, state="idle")
    text += 'Thread 8 (idle): "ui"\n    draw (ui.py:7)\n    _bootstrap (threading.py:966)\n'
    assert diagnosed_text(tmp_path, text).cause == "unknown"


def test_an_executors_shutdown_waits_for_its_own_threads(tmp_path):
    text = py_spy(7, "join (threading.py:1089)", "shutdown (concurrent/futures/thread.py:229)", MAIN, state="idle")
    text += 'Thread 8 (idle): "a"\n    readinto (socket.py:705)\n    listen (ui.py:7)\n'
    text += 'Thread 9 (active+gil): "b"\n    job (app.py:9)\n    _worker (concurrent/futures/thread.py:77)\n'
    assert diagnosed_text(tmp_path, text).culprit.tid == 9


@pytest.mark.parametrize(("title", "ranks"), [("TP3", [3]), ("PP0_TP0", [0]), ("PP2_TP1", [])])
def test_one_title_gives_only_the_rank_that_it_says(tmp_path, title, ranks):
    text = py_spy(7, *IN_ALL_REDUCE).replace("python -u train.py", f"sglang::scheduler_{title}")
    assert [rank for group in diagnosed_text(tmp_path, text).ranks for rank in group.ranks] == ranks


@pytest.mark.parametrize(
    ("functions", "waits_in"),
    [
        (("??", "commFree", "ncclCommAbort"), "collective"),
        (("pthread_cond_wait", "ncclCommDestroy"), "collective"),
        (("??", "nvshmem_barrier_all"), "collective"),
        (("pthread_cond_wait", "torch::mps::MPSModule_deviceSynchronize"), "gpu"),
        (("??", "zeEventHostSynchronize"), "gpu"),
    ],
)
def test_native_frames_of_other_libraries(tmp_path, functions, waits_in):
    verdict = diagnosed_text(tmp_path, gdb(*functions, "main"))
    assert (verdict.waits_in, verdict.cause) == (waits_in, "unknown")


@pytest.mark.parametrize(("call", "cause"), [("amdgpu_bo_create", "driver_stall"), ("kfd_wait_on_events", "unknown")])
def test_a_task_in_amds_driver(tmp_path, call, cause):
    text = f"task:python state:D stack:0 pid:7 ppid:1\n schedule+0x2c/0x80\n {call}+0x42/0x210 [amdgpu]\n"
    assert diagnosed_text(tmp_path, text).cause == cause


@pytest.mark.parametrize("inner", ['"io.py", line 1 in read', '"threading.py", line 3 in wait'])
def test_the_thread_that_threading_did_not_start_stands_for_the_process(tmp_path, inner):
    header = "Thread 0x0000{} (most recent call first):\n"
    text = header.format("498c") + f'  File {inner}\n  File "threading.py", line 9 in _bootstrap\n'
    text += header.format("4470") + '  File "app.py", line 5 in load\n'
    assert diagnosed_text(tmp_path, text).chain[0].line == 5


@pytest.mark.parametrize(
    ("functions", "waits_in", "cause"),
    [
        (("sched_yield", "exec_blas"), "none", "busy_loop"),
        (("sched_yield", "cudaStreamSynchronize"), "gpu", "gpu_kernel"),
        (("sched_yield", "ncclAllToAll"), "collective", "unknown"),
        (("__pthread_clockjoin_ex", "stop_pool", "fork"), "threading", "unknown"),
        (("std::thread::join", "stop_pool", "exit"), "threading", "exit_blocked"),
        (("??", "std::condition_variable::wait"), "threading", "unknown"),
        (("pthread_cond_timedwait", "take_gil"), "threading", "gil_held"),
    ],
)
def test_native_spins_and_joins(tmp_path, functions, waits_in, cause):
    verdict = diagnosed_text(tmp_path, gdb(*functions, "main"))
    assert (verdict.waits_in, verdict.cause) == (waits_in, cause)


@pytest.mark.parametrize(("between", "cause"), [("__del__ (ref.py:3)", "lock_cycle"), ("visit (ref.py:3)", "unknown")])
def test_a_finalizer_that_enters_the_function_which_it_interrupted(tmp_path, between, cause):
    text = py_spy(7, "send (client.py:4)", between, "send (client.py:8)", MAIN, state="idle")
    assert diagnosed_text(tmp_path, text).cause == cause


def test_another_threads_collective_says_more_than_a_main_thread_with_no_known_wait(tmp_path):
    text = py_spy(7, "serve (app.py:4)", MAIN, state="idle") + 'Thread 8 (idle): "forward"\n'
    verdict = diagnosed_text(tmp_path, text + "".join(f"    {frame}\n" for frame in IN_ALL_REDUCE[:3]))
    assert verdict.waits_in == "collective"


def test_a_wait_for_the_gpu_beside_a_logged_timeout_is_that_collective(tmp_path):
    text = py_spy(7, *IN_A_MODEL) + "RuntimeError: DeepEP error: CPU recv timeout\n"
    assert (diagnosed_text(tmp_path, text).waits_in, diagnosed_text(tmp_path, text).cause) == ("collective", "unknown")


def test_paths_that_the_sender_has_elided_are_not_taken_for_their_own(tmp_path):
    text = 'File ".../shm_broadcast.py", line 7, in dequeue\nFile ".../shm_broadcast.py", line 6, in helper\n'
    assert diagnosed_text(tmp_path, text).waits_in == "subprocess"


@pytest.mark.parametrize("name", ["-", "[Not Found]", "Unknown Error"])
def test_a_gpus_holder_with_no_name(tmp_path, name):
    assert diagnosed_text(tmp_path, f"|    0     31794    C   {name}      5371MiB |\n").cause == "zombie"
