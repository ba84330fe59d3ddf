"""A vLLM server with two workers, as recorded and with one fact changed."""

from msgspec.structs import replace

from tests.support import recordings
from tests.unit import changes

KERNEL, RAISED = "on_vllm_workers.kernel_never_ends", "on_vllm_workers.worker_runs_out_of_memory"


def without(name, **nothing):
    return changes.each_snapshot(recordings.load(name), lambda snapshot: replace(snapshot, **nothing))


def with_second_gpu(name, **readings):
    def change(snapshot):
        first, second, *rest = snapshot.driver.gpus
        second = replace(second, samples=tuple(replace(sample, **readings) for sample in second.samples))
        return replace(snapshot, driver=replace(snapshot.driver, gpus=(first, second, *rest)))

    return changes.each_snapshot(recordings.load(name), change)


def with_log(name, rewrite):
    def change(snapshot):
        return replace(snapshot, logs=tuple(replace(log, lines=tuple(rewrite(log.lines))) for log in snapshot.logs))

    return changes.each_snapshot(recordings.load(name), change)


def with_a_working_gpu():
    return with_second_gpu(KERNEL, memory_utilization=60, power_w=380)


def with_unread_gpus():
    return without(KERNEL, driver=None)


ENDINGS = {
    "queued_work_runs": (with_a_working_gpu(), "unknown", "gpu_kernel"),
    "may_have_queued": (with_unread_gpus(), "unknown", "unknown"),
}
