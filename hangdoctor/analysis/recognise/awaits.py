"""Makes a node of each asyncio task, and recognises its wait. Later stages judge a task as they do a thread."""

from hangdoctor.analysis.job import Host, Job, ProcessNode, TaskNode
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.analysis.recognise.waits import Recogniser, basic, relabelled
from hangdoctor.model import Await, SystemCall, TaskSample, Thread, ThreadSample

_WAIT_BY_FILE_KIND = {"socket": "recv", "pipe": "pipe_read"}


def _run_digest(sample: TaskSample, awaits: Await) -> int:
    """Return a stand-in for a thread's count of runs: if it differs between two samples, the task has run.

    A future's address is reused at once, so the task's own variables and its socket's counters go in too.
    """
    parts = (part for state in sample.frame_states or () for part in state.parts if not part.opaque)
    socket = sample.file.socket if sample.file else None
    traffic = (socket.received or 0) + (socket.sent or 0) if socket else 0
    variables = tuple(part.place or hash(part.digests) for part in parts if part.mutable or not part.place)
    return hash((sample.stack or 0, awaits.future or 0, awaits.turn or 0, traffic, variables))


def _run_digests(samples: tuple[TaskSample, ...]) -> list[int | None]:
    """Return each sample's digest. On a busy process only some samples have variables, and then none are compared."""
    if not all(sample.frame_states for sample in samples):
        samples = tuple(TaskSample(sample.index, sample.stack, sample.awaits, sample.file) for sample in samples)
    return [_run_digest(sample, sample.awaits) if sample.awaits else None for sample in samples]


def _as_thread_sample(sample: TaskSample, run_digest: int | None) -> ThreadSample:
    if (awaits := sample.awaits) is None:
        return ThreadSample(sample.index, "R", stack=sample.stack, serves=sample.serves)
    files = (sample.file,) if sample.file else ()
    return ThreadSample(
        sample.index,
        "S",
        runs=run_digest,
        call=SystemCall("await", files, child=awaits.child, timed=awaits.timed, expires_s=awaits.left_s),
        stack=sample.stack,
        values=sample.values,
        serves=sample.serves,
        frame_states=sample.frame_states,
    )


def _by_frames(recogniser: Recogniser, host: Host, sample: ThreadSample, start: str) -> Wait:
    """Return the wait that the rows make of a basic wait. A task has only Python frames to go by."""
    kind = recogniser.by_stack_numbers(host, basic(start), None, None, None, sample.stack)
    return Wait(kind.mechanism, kind.label, sample, host.stack(sample.stack), traits=kind.traits, rules=kind.rules)


def _wait(recogniser: Recogniser, host: Host, seen: TaskSample, sample: ThreadSample) -> Wait:
    wait = _by_frames(recogniser, host, sample, "future")
    if seen.awaits is None:
        return relabelled(wait, "running")._replace(traits=(), rules=())
    if seen.awaits.tasks and wait.mechanism == "future":
        return relabelled(wait, "task" if len(seen.awaits.tasks) == 1 else "tasks")
    if seen.awaits.pooled or seen.awaits.threads:
        return relabelled(wait, "executor")._replace(traits=())
    if seen.file and seen.file.kind in _WAIT_BY_FILE_KIND and wait.mechanism in ("future", "queue"):
        return _by_frames(recogniser, host, sample, _WAIT_BY_FILE_KIND[seen.file.kind])
    if wait.has("reads_body") and any(value.number == 0 for value in wait.values_in("receive", "self.more_body")):
        return relabelled(wait, "spent_body")._replace(traits=basic("spent_body").traits)
    return wait


def _tasks_of(recogniser: Recogniser, proc: ProcessNode) -> dict[TaskNode, ThreadWaits]:
    tasks = {}
    # Shorter names come first, so that Task-9 is before Task-10.
    for task in sorted(proc.record.tasks, key=lambda task: (len(task.name or ""), task.name or "", task.address)):
        samples = tuple(map(_as_thread_sample, task.samples, _run_digests(task.samples)))
        waits = [_wait(recogniser, proc.host, seen, sample) for seen, sample in zip(task.samples, samples, strict=True)]
        if task.failure:
            label = basic("failed_task").label.format(failure=task.failure)
            waits = [relabelled(wait, "failed_task")._replace(label=label) for wait in waits]
        usual = next((wait for wait in reversed(waits) if wait.sample.state != "R"), waits[-1])
        roles = recogniser.roles.of_task(proc.host, usual.sample.stack, task.name or "")
        node = TaskNode(Thread(samples, task.thread, name=task.name), proc, task=task)
        tasks[node] = ThreadWaits(waits, usual, roles)
    return tasks


def recognise(job: Job) -> dict[ProcessNode, dict[TaskNode, ThreadWaits]]:
    procs = [proc for proc in job.procs if proc.record.tasks and not proc.main.has("halted")]
    recogniser = Recogniser(job.rules)
    return {proc: _tasks_of(recogniser, proc) for proc in procs}
