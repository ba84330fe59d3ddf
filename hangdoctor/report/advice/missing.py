"""What pasted text lacks, and how its sender can get that: on their system, and with the job alive or not."""

import re
from itertools import chain

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.logs.job_end import has_ended, kernel_name
from hangdoctor.analysis.findings.logs.progress_lines import logs_of
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.report.advice import recorder
from hangdoctor.report.wording.hardware import is_on_amd, is_on_cpus

_IN_ANOTHER_PROCESS = ("child", "pool", "channel", "dataloader", "helper", "reply")
_IN_ANOTHER_THREAD = ("lock", "gil", "join", "queue", "future", "backward")
_UNSETTLED_CAUSES = (None, "unknown", "queue_starved", "busy_loop", "exit_blocked")
_HARDWARE_CAUSES = ("gpu_fault", "driver_stall", "gpu_exclusive")
OF_TORCH = re.compile(r"torch/|c10d|ProcessGroupNCCL|WorkNCCL")
# torch 2.14 still reads these names beside its TORCH_FR_ ones.
_RECORDER = (
    "to compare every rank's calls, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, "
    "and add the files that torch then writes at a timeout"
)
_NEXT_RUN = "start the next run with `hangdoctor run -- COMMAND`, which saves the evidence while the job is stuck"


def ended_on_an_exception(analysis: Analysis) -> bool:
    """Return whether the job has died of an exception, whose traceback is then the whole answer."""
    now = analysis.deciding.now if analysis.deciding else None
    return now == fact("now.first_failure") and has_ended(analysis.job)


def to_name_the_kernel(analysis: Analysis) -> str:
    pid = analysis.conclusion.culprit.pid or "PID"
    if is_on_amd(analysis.job):
        return (
            f"to name the kernel: rocgdb -p {pid} -batch -ex 'info dispatches', which stops the job; or rerun with "
            "HSA_TOOLS_LIB=librocm-debug-agent.so.2 HSA_ENABLE_DEBUG=1, and send SIGQUIT when it is stuck"
        )
    return (
        f"to name the kernel: cuda-gdb -p {pid} -batch -ex 'info cuda kernels', which stops the job and may end it; "
        "or rerun with CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1, and write to its corepipe file when it is stuck"
    )


def _wanted_dump(thread: ThreadNode) -> tuple[str, str] | None:
    """Return what would lead on from the chain's last thread, and the options of `py-spy dump` that show it."""
    if thread.mechanism in _IN_ANOTHER_PROCESS:
        whose = "the child's dump" if thread.mechanism == "child" else "the workers' dumps"
        return whose, "--subprocesses "
    if thread.mechanism == "cluster":
        return "the dumps of the workers that should return the result", ""
    if thread.is_idle:
        return "the dump of the process that should give this one work", ""
    if thread.has("runs") and thread.wait.sample.has_gil:
        return "two more dumps, some seconds apart, to tell a stuck loop from real work", "--locals "
    if thread.mechanism in _IN_ANOTHER_THREAD and len(thread.proc.threads) == 1:
        return "the stacks of all the process's threads", ""
    if thread.wait.sample.native is None and (thread.has("runs") or thread.mechanism in ("unseen", "lock")):
        return "the native frames", "--native "
    return None if thread.wait.stack else ("the Python frames", "")


def _py_spy(systems: set[str]) -> str:
    return "sudo py-spy dump" if "macOS" in systems else "py-spy dump"


def _ask_for_dump(job: Job, thread: ThreadNode, systems: set[str]) -> list[str]:
    if not (wanted := _wanted_dump(thread)):
        return []
    what, options = wanted
    is_elsewhere = thread.is_idle or thread.mechanism == "cluster"
    if "core file" in systems:
        in_this_core = not (is_elsewhere or thread.mechanism in _IN_ANOTHER_PROCESS or thread.has("runs"))
        return [f"add {what}: pystack core --native-all CORE"] if in_this_core else []
    pid = None if is_elsewhere or has_ended(job) else thread.proc.record.pid
    when = "when the job is stuck again, collect" if has_ended(job) else "add"
    # py-spy 0.4 reads no native frames on macOS.
    command = "sample" if "macOS" in systems and options == "--native " else f"{_py_spy(systems)} {options}--pid"
    return [f"{when} {what}: {command} {pid or 'PID'}"]


def _ask_for_ranks(analysis: Analysis) -> str:
    verdict = analysis.conclusion
    has_stacks = any(thread.wait.stack for thread in analysis.chain.threads)
    if verdict.culprit.rank is not None and verdict.cause != "rank_mismatch" and not has_stacks:
        return f"add the last lines of rank {verdict.culprit.rank}'s log"
    if has_stacks and not has_ended(analysis.job):
        return "add the other ranks' dumps, from every host: the cause is usually a rank that is not waiting here"
    return "add the other ranks' last lines, from every host: the cause is usually a rank that logs no error"


def _ask_for_records(analysis: Analysis) -> list[str]:
    """Return the request for Flight Recorder dumps, if the job uses torch on GPUs and the paste has none."""
    job = analysis.job
    has_records = any(host.snapshot.flight_records for host in job.hosts)
    if analysis.conclusion.cause not in ("unknown", "rank_mismatch") or has_records or is_on_cpus(job):
        return []
    if recorder.cannot_see(analysis):
        return []
    files = (frame.file or "" for thread in analysis.chain.threads for frame in thread.wait.stack)
    lines = (line for log in logs_of(job) for line in log.lines)
    return [_RECORDER] if any(map(OF_TORCH.search, chain(files, lines))) else []


def _is_at_a_collective(analysis: Analysis, last: ThreadNode | None) -> bool:
    if last and last is analysis.chain.root and not last.has("communicates"):
        return False
    return analysis.conclusion.waits_in == "collective" or bool(last and "distributed" in last.roles)


def _particular_asks(analysis: Analysis, systems: set[str]) -> list[str]:
    job, verdict = analysis.job, analysis.conclusion
    last = analysis.chain.threads[-1] if analysis.chain.threads else None
    if verdict.cause in _HARDWARE_CAUSES:
        return []
    if _is_at_a_collective(analysis, last):
        return [_ask_for_ranks(analysis), *_ask_for_records(analysis)]
    if verdict.waits_in == "gpu" and (last is None or last.has("cuda")):
        kernel = [] if kernel_name(job) or systems else [to_name_the_kernel(analysis)]
        return [_ask_for_ranks(analysis), *kernel] if last and verdict.cause == "unknown" else kernel
    if last is None:
        return []
    if last.wait.sample.state == "D" and last.wait.sample.kernel is None:
        return [f"add the thread's kernel stack: sudo cat /proc/{last.proc.record.pid or 'PID'}/stack"]
    return _ask_for_dump(job, last, systems) if verdict.cause in _UNSETTLED_CAUSES else []


def from_a_paste(analysis: Analysis) -> list[str]:
    job, verdict = analysis.job, analysis.conclusion
    if verdict.state == "progressing" or verdict.cause == "gpu_context" or ended_on_an_exception(analysis):
        return []
    systems = {system for file in job.capture.inputs for system in file.taken_from}
    asks = _particular_asks(analysis, systems)
    if systems & {"Windows", "macOS"}:
        command = f"{_py_spy(systems)} --subprocesses --pid PID"
        return asks or [f"while the job is stuck, run this twice, some seconds apart, and add both: {command}"]
    if has_ended(job) or systems:
        return [*asks, _NEXT_RUN]
    if asks or verdict.cause in _HARDWARE_CAUSES:
        return asks
    return ["for a firm answer, run this while the job is stuck: hangdoctor attach PID (or --slurm JOBID)"]
