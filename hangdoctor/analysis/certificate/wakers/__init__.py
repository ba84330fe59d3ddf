"""Who could end each wait, going by descriptors, the process tree and what code can reach, and never by a name."""

from collections.abc import Callable

from hangdoctor.analysis.certificate import stillness
from hangdoctor.analysis.certificate.wakers import files, processes, ranks, tasks, threads
from hangdoctor.analysis.certificate.wakers.base import Anyone, Entries, Wakers, of_anyone
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, RecordedGroup, TaskNode, ThreadNode
from hangdoctor.knowledge.mechanisms import Mechanism

__all__ = ["BY_MECHANISM", "Anyone", "Wakers", "wakers_of"]

BY_MECHANISM: dict[Mechanism, Callable[[Job, ThreadNode], Wakers]] = {
    "collective": ranks.of_collective,
    "rendezvous": ranks.of_collective,
    "mpi": ranks.of_collective,
    "finalize": ranks.of_finalize,
    "transfer": lambda job, thread: Wakers(objection=stillness.at_work(thread)),
    "backward": ranks.of_gpu,
    "gpu": ranks.of_gpu,
    "driver": lambda job, thread: Wakers(outside=fact("outside.driver")),
    "pipeline": processes.of_pipeline,
    "helper": processes.of_helper,
    "dataloader": processes.of_loader,
    "child": processes.of_child,
    "pool": processes.of_pool,
    "cluster": processes.of_cluster,
    "channel": processes.of_channel,
    "idle": processes.of_idle,
    # Nobody in the job. That is no proof, since whoever stopped the process can continue it.
    "stopped": lambda job, thread: Wakers(),
    "dead": processes.of_dead,
    "lock": threads.of_lock,
    "gil": threads.of_gil,
    "join": threads.of_join,
    "queue": threads.of_queue,
    "future": threads.of_future,
    "fork_unsafe": threads.of_native_wait,
    "futex": threads.of_native_wait,
    "unseen": threads.of_native_wait,
    "sleep": threads.of_sleep,
    "spin": threads.of_spin,
    "running": threads.of_spin,
    "pipe_read": files.of_pipe,
    "pipe_write": files.of_pipe,
    "socket": files.of_socket,
    "message": files.of_message,
    "reply": files.of_message,
    "event_loop": files.of_event_loop,
    "storage": files.of_storage,
    "file_lock": files.of_file_lock,
    "prompt": files.of_prompt,
}

_FED_BY_ANY_WORKER = ("queue", "future", "sleep")


def _of_thread(job: Job, thread: ThreadNode) -> Wakers:
    if isinstance(thread, TaskNode) and (wakers := tasks.of_task(job, thread)):
        return wakers
    if thread.is_between_tasks and thread.mechanism == "event_loop":
        return tasks.of_loop(job, thread)
    return tasks.of_handover(thread) or BY_MECHANISM[thread.mechanism](job, thread)


def wakers_of(job: Job, node: Node) -> Wakers:
    match node:
        case ThreadNode() if node.proc.record.pool and node.mechanism in _FED_BY_ANY_WORKER:
            return processes.with_workers(job, node, _of_thread(job, node))
        case ThreadNode():
            return _of_thread(job, node)
        case Anyone():
            return of_anyone(job, node)
        case Entries():
            return Wakers(tuple(job.entries))
        case ranks.Departed():
            return ranks.of_departed(job, node)
        case Group():
            return ranks.of_group(job, node)
        case RecordedGroup():
            return ranks.of_recorded_group(job, node)
    raise TypeError(f"the wakers of a {type(node).__name__} are not known")
