"""Makes a node of each asyncio task, and recognises its wait. Later steps then judge it as they do a thread."""

from hangdoctor.analysis.job import Job, ProcessNode, TaskNode
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.analysis.recognise.waits import Recogniser
from hangdoctor.knowledge.mechanisms import Mechanism
from hangdoctor.model import Await, SystemCall, TaskSample, Thread, ThreadSample

_ON_A_FILE: dict[str, tuple[Mechanism, str]] = {
    "socket": ("socket", "recv"),
    "pipe": ("pipe_read", "a read from a pipe"),
}


def _mark(sample: TaskSample, awaits: Await) -> int:
    """It stands for a thread's count of runs: if it differs between two samples, the task has run.

    A future's address is reused at once, so the task's own numbers and its socket's counters go in too.
    """
    parts = (part for state in sample.frame_states or () for part in state.parts if not part.opaque)
    link = sample.file.socket if sample.file else None
    moved = (link.received or 0) + (link.sent or 0) if link else 0
    own = tuple(part.place or hash(part.digests) for part in parts if part.mutable or not part.place)
    return hash((sample.stack or 0, awaits.future or 0, awaits.turn or 0, moved, own))


def _as_a_threads(sample: TaskSample, mark: int | None) -> ThreadSample:
    if (awaits := sample.awaits) is None:
        return ThreadSample(sample.index, "R", stack=sample.stack, serves=sample.serves)
    files = (sample.file,) if sample.file else ()
    return ThreadSample(
        sample.index,
        "S",
        runs=mark,
        call=SystemCall("await", files, child=awaits.child, timed=awaits.timed, expires_s=awaits.left_s),
        stack=sample.stack,
        values=sample.values,
        serves=sample.serves,
        frame_states=sample.frame_states,
    )


def _marks(samples: tuple[TaskSample, ...]) -> list[int | None]:
    """On a busy process its state is read in only some samples, and that it was left out is no change."""
    if not all(each.frame_states for each in samples):
        samples = tuple(TaskSample(each.index, each.stack, each.awaits, each.file) for each in samples)
    return [_mark(each, each.awaits) if each.awaits else None for each in samples]


def _wait(recogniser: Recogniser, proc: ProcessNode, seen: TaskSample, sample: ThreadSample) -> Wait:
    wait = recogniser.awaiting(proc.host, sample, ("future", "a future"))
    if seen.awaits is None:
        return Wait("running", "running", sample, wait.stack)
    if seen.awaits.tasks and wait.mechanism == "future":
        return wait._replace(mechanism="join", label="a task" if len(seen.awaits.tasks) == 1 else "its tasks")
    if seen.awaits.pooled or seen.awaits.threads:
        return wait._replace(mechanism="future", label="an executor", traits=())
    if seen.file and seen.file.kind in _ON_A_FILE and wait.mechanism in ("future", "queue"):
        return recogniser.awaiting(proc.host, sample, _ON_A_FILE[seen.file.kind])
    return wait


def _tasks_of(recogniser: Recogniser, proc: ProcessNode) -> dict[TaskNode, ThreadWaits]:
    found = {}
    for task in sorted(proc.record.tasks, key=lambda each: (len(each.name or ""), each.name or "", each.address)):
        samples = tuple(map(_as_a_threads, task.samples, _marks(task.samples)))
        waits = [_wait(recogniser, proc, *each) for each in zip(task.samples, samples, strict=True)]
        if task.failure:
            waits = [each._replace(mechanism="dead", label=f"ended with {task.failure}") for each in waits]
        usual = next((each for each in reversed(waits) if each.sample.state != "R"), waits[-1])
        node = TaskNode(Thread(samples, task.thread, name=task.name), proc, task=task)
        found[node] = ThreadWaits(
            waits, usual, recogniser.roles_of_task(proc.host, usual.sample.stack, task.name or "")
        )
    return found


def recognise(job: Job) -> dict[ProcessNode, dict[TaskNode, ThreadWaits]]:
    procs = [proc for proc in job.procs if proc.record.tasks and not proc.main.has("halted")]
    recogniser = Recogniser(job.rules)
    return {proc: _tasks_of(recogniser, proc) for proc in procs}
