"""Small reports of the kinds that people paste, each with the verdict that it should get."""

import io
import zipfile

import hangdoctor
from tests.support.posting import check_verdict_survives
from tests.support.thorough import IS_THOROUGH

SITE = "/opt/env/lib/python3.10/site-packages"
C10D = "torch/distributed/distributed_c10d.py"


def gist(verdict):
    return {key: verdict[key] for key in ("state", "waits_in", "cause", "confidence")} | {
        key: verdict["culprit"][key] for key in ("rank", "line", "function")
    }


def diagnosed_text(folder, text):
    (folder / "paste.txt").write_text(text, encoding="utf-8")
    capture = hangdoctor.load(folder / "paste.txt")
    if IS_THOROUGH:
        check_verdict_survives(capture)
    return hangdoctor.diagnose(capture)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, pieces in members.items():
            with archive.open(name, "w") as member:
                member.writelines(pieces)
    return buffer.getvalue()


def py_spy(pid, *frames, state="active"):
    lines = [f"Process {pid}: python -u train.py", "Python v3.10.12 (/opt/env/bin/python3.10)", ""]
    return "\n".join([*lines, f'Thread {pid} ({state}): "MainThread"', *(f"    {each}" for each in frames), ""])


IN_ALL_REDUCE = (
    f"all_reduce ({C10D}:2050)",
    "wrapper (torch/distributed/c10d_logger.py:47)",
    "step (train.py:31)",
    "<module> (train.py:90)",
)
IN_BARRIER = (
    f"barrier ({C10D}:3703)",
    "wrapper (torch/distributed/c10d_logger.py:47)",
    "save (train.py:55)",
    "<module> (train.py:92)",
)
IN_A_READ = (
    "read (ssl.py:1130)",
    "recv_into (ssl.py:1274)",
    "readinto (socket.py:705)",
    "fetch (data.py:58)",
    "<module> (train.py:88)",
)


def gpu_table(*gpus):
    """Each is its watts, MiB, per cent and process name."""
    rows = ["| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |"]
    for index, (watts, used, busy, _) in enumerate(gpus):
        rows += [
            f"|   {index}  NVIDIA A100-SXM4-80GB          On  |   00000000:{index + 1}7:00.0 Off |              "
            f"      0 |",
            f"| N/A   34C    P0             {watts}W /  400W |   {used}MiB /  81920MiB |    {busy}%      Default |",
            "|                                         |                        |             Disabled |",
            "+-----------------------------------------+------------------------+----------------------+",
        ]
    rows.append("|  GPU   GI   CI        PID   Type   Process name                              GPU Memory |")
    rows += [
        f"|    {at}   N/A  N/A      {7100 + at}      C   {name}          {used}MiB |"
        for at, (_, used, _, name) in enumerate(gpus)
    ]
    return "\n".join(rows) + "\n"


def timeout_line(rank, operation):
    work = f"WorkNCCL(SeqNum=812, OpType={operation}, NumelIn=1, NumelOut=1, Timeout(ms)=600000)"
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"{work} ran for 600041 milliseconds before timing out.\n"
    )


WAITING = (88, 40200, 100, "python")
REPORTS = {
    "py-spy": (
        {"rank0.txt": py_spy(7100, *IN_ALL_REDUCE), "rank1.txt": py_spy(7101, *IN_A_READ, state="idle")},
        {"waits_in": "collective", "cause": "socket_wait", "rank": 1, "line": 58},
    ),
    "py-spy, different calls": (
        {f"rank{rank}.txt": py_spy(7100 + rank, *(IN_BARRIER if rank == 2 else IN_ALL_REDUCE)) for rank in range(3)},
        {"cause": "rank_mismatch", "rank": 2, "line": 55},
    ),
    "py-spy, three dumps that move": (
        {
            "dumps.txt": "".join(
                py_spy(7100, f"step (train.py:{line})", "<module> (train.py:90)") for line in (20, 24, 31)
            )
        },
        {"state": "progressing"},
    ),
    "py-spy, a queue whose feeder's wait cannot be told": (
        {
            "dump.txt": py_spy(
                7100, "wait (threading.py:320)", "get (queue.py:171)", "<module> (train.py:9)", state="idle"
            )
            + 'Thread 7101 (idle): "Thread-1"\n    produce (train.py:4)\n    _bootstrap (threading.py:973)\n'
        },
        {"waits_in": "threading", "cause": "unknown", "line": 4},
    ),
    "py-spy, an idle server beside a stuck process": (
        {
            "server.txt": py_spy(
                7100, "select (selectors.py:416)", "serve_forever (socketserver.py:232)", state="idle"
            ),
            "worker.txt": py_spy(
                7200, "wait (threading.py:320)", "get (queue.py:171)", "<module> (work.py:9)", state="idle"
            ),
        },
        {"state": "unknown", "cause": "queue_starved"},
    ),
    "pystack": (
        {
            "stack.txt": f"""Traceback for thread 7100 (python) [] (most recent call last):
    (Python) File "/srv/train.py", line 12, in <module>
        load_kernels()
    (Python) File "{SITE}/torch/utils/cpp_extension.py", line 1724, in _jit_compile
        baton.wait()
    (Python) File "{SITE}/torch/utils/file_baton.py", line 42, in wait
        time.sleep(self.wait_seconds)
"""
        },
        {"cause": "file_lock", "line": 12},
    ),
    "faulthandler": (
        {
            "stderr.txt": """Timeout (0:05:00)!
Thread 0x00007f3a5c7fe700 (most recent call first):
  File "/usr/lib/python3.10/queue.py", line 171 in get
  File "/srv/train.py", line 17 in upload
  File "/usr/lib/python3.10/threading.py", line 973 in _bootstrap

Thread 0x00007f3b1d2c4740 (most recent call first):
  File "/usr/lib/python3.10/threading.py", line 1567 in _shutdown
"""
        },
        {"cause": "exit_blocked", "line": 17},
    ),
    "Ctrl-C": (
        {
            "terminal.txt": f"""^CTraceback (most recent call last):
  File "/srv/train.py", line 8, in <module>
    dist.init_process_group("nccl")
  File "{SITE}/{C10D}", line 1177, in init_process_group
    store, rank, world_size = next(rendezvous_iterator)
  File "{SITE}/torch/distributed/rendezvous.py", line 174, in _create_c10d_store
    return TCPStore(
KeyboardInterrupt
"""
        },
        {"cause": "rendezvous", "line": 8},
    ),
    "gdb": (
        {
            "bt.txt": """Thread 1 (Thread 0x7f3b1d2c4740 (LWP 7100) "python"):
#0  0x00007f3b1d3a1c9b in sched_yield () from /lib/x86_64-linux-gnu/libc.so.6
#1  0x00007f3a9a2f10d5 in ?? () from /lib/x86_64-linux-gnu/libcuda.so.1
#2  0x00007f3b0c64a0d8 in cudaStreamSynchronize () from /opt/env/lib/libcudart.so.12
#3  0x000055d0c81f2a31 in _PyEval_EvalFrameDefault ()
"""
        },
        {"waits_in": "gpu", "cause": "gpu_kernel"},
    ),
    "gdb, OpenMP after a fork": (
        {
            "bt.txt": """#0  0x00007f3b1d3a1c9b in do_wait (val=8, addr=0x55d0c9a1) at wait.h:67
#1  0x00007f3a9a2f10d5 in gomp_team_barrier_wait_end (bar=0x55d0c9a0, state=8) at bar.c:112
#2  0x00007f3b0c64a0d8 in at::native::add_kernel() () from /opt/env/lib/libtorch_cpu.so
"""
        },
        {"cause": "lock_abandoned"},
    ),
    "py-spy top": (
        {
            "top.txt": """  %Own   %Total  OwnTime  TotalTime  Function (filename:line)
100.00% 100.00%   12.00s    12.00s   read (ssl.py:1130)
  0.00% 100.00%   0.000s    12.00s   fetch (data.py:58)
  0.00%   2.00%   0.000s    0.200s   report (log.py:5)
"""
        },
        {"cause": "socket_wait", "line": 58},
    ),
    "ps, a defunct rank": (
        {
            "rank0.txt": py_spy(7100, *IN_ALL_REDUCE),
            "ps.txt": "  PID  PPID STAT COMMAND\n 7100  7000 Rl python train.py\n 7101  7000 Z  [python] <defunct>\n",
        },
        {"cause": "rank_exited"},
    ),
    "a question in the log": (
        {"slurm.out": "wandb: Enter your choice: " + timeout_line(1, "ALLREDUCE")},
        {"state": "hung", "cause": "prompt"},
    ),
    "nvidia-smi, one GPU idle": (
        {"smi.txt": gpu_table(WAITING, WAITING, (61, 40100, 0, "python"), WAITING)},
        {"waits_in": "collective", "rank": 2},
    ),
    "nvidia-smi, nameless holders": ({"smi.txt": gpu_table((60, 30000, 0, "-"))}, {"cause": "zombie"}),
    "nvidia-smi, a bare context": ({"smi.txt": gpu_table((60, 471, 0, "python"))}, {"cause": "gpu_context"}),
    "nvidia-smi CSV": (
        {
            "smi.csv": (
                "index, utilization.gpu [%], power.draw [W], power.limit [W], memory.used [MiB]\n"
                "0, 100 %, 71.50 W, 400.00 W, 30100 MiB\n"
            )
        },
        {"cause": "gpu_kernel"},
    ),
    "ps": (
        {
            "rank0.txt": py_spy(7100, *IN_ALL_REDUCE),
            "rank1.txt": py_spy(7101, "step (train.py:28)", "<module> (train.py:90)", state="idle"),
            "ps.txt": (
                "  PID  PPID STAT COMMAND\n 7100  7000 Rl   python -u train.py\n 7101  7000 Tl   python -u train.py\n"
            ),
        },
        {"cause": "stopped", "rank": 1},
    ),
    "NCCL timeouts": (
        {"slurm.out": "".join(timeout_line(rank, "BROADCAST" if rank == 3 else "ALLREDUCE") for rank in range(4))},
        {"state": "hung", "cause": "rank_mismatch", "rank": 3},
    ),
    "dmesg": (
        {
            "dmesg.txt": (
                "[81234.551201] NVRM: Xid (PCI:0000:17:00): 79, pid=7100, name=python, GPU has fallen off the bus.\n"
            )
        },
        {"cause": "gpu_fault"},
    ),
}
