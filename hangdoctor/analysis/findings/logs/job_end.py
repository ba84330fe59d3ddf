"""What the input shows of the job apart from its waits, on which the next step depends."""

from hangdoctor.analysis.findings.logs.progress_lines import Files, goes_on, indexes_of, logs_of
from hangdoctor.analysis.job import Job
from hangdoctor.formats.gpu.gpu_kernels import parse_kernels
from hangdoctor.formats.logs.tracebacks import WORKERS_FOLDER, parse_tracebacks
from hangdoctor.knowledge.log_signs import AMD, COLLECTIVE_KERNEL, ECHO, ENDED
from hangdoctor.model import Log


def ending_line(job: Job) -> str | None:
    """Return the line in which a launcher or scheduler ended the job, unless the job has restarted and worked since."""
    if not (endings := set(job.log_search.matching(ENDED.alternatives))):
        return None
    files = Files(logs_of(job))
    for log in logs_of(job):
        indexes = indexes_of(log, endings)
        if indexes and not files.goes_on_after(log, indexes[-1]):
            return log.lines[indexes[0]]
    return None


def _is_of_a_dead_worker(log: Log) -> bool:
    """Return whether a worker's log shows that it ended. torchrun then ends the job, but logs that elsewhere."""
    if log.raised_at or not WORKERS_FOLDER.match(log.name):
        return bool(log.raised_at)
    last = parse_tracebacks(log.lines)[-1:]
    return any(ECHO.search(raised.texts[-1]) and not goes_on(log.lines[raised.end :]) for raised in last)


def has_ended(job: Job) -> bool:
    """Return whether the watchdog saw the job end, or its logs say so. There is then nothing to attach to."""
    if job.capture.history:
        return job.capture.history.trigger == "ended"
    return not job.watched and (any(map(_is_of_a_dead_worker, logs_of(job))) or ending_line(job) is not None)


def has_amd_gpus(job: Job) -> bool:
    """Return whether tables or logs show AMD's GPUs. Beside NVIDIA's, AMD's driver is taken to run only the screen."""
    drivers = [driver for host in job.hosts if (driver := host.snapshot.driver) and driver.gpus]
    if drivers or any(host.snapshot.xids for host in job.hosts):
        return any(driver.vendor == "amd" for driver in drivers)
    return bool(job.log_search.matching(AMD.alternatives))


def kernel_names(job: Job) -> list[str]:
    """Return the kernels that a GPU's debugger showed running. Collectives come last, as they wait for the rest."""
    names = [] if job.watched else parse_kernels(job.log_search.lines)
    return sorted(names, key=lambda name: bool(COLLECTIVE_KERNEL.search(name)))


def kernel_name(job: Job) -> str | None:
    return next(iter(kernel_names(job)), None)
