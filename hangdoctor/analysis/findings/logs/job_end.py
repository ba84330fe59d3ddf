"""What the input shows of the job apart from its waits, on which the next step depends."""

from hangdoctor.analysis.findings.logs.progress_lines import Files, goes_on, logs_of
from hangdoctor.analysis.job import Job
from hangdoctor.formats.gpu.gpu_kernels import parse_kernels
from hangdoctor.formats.logs.tracebacks import WORKERS_FOLDER, parse_tracebacks
from hangdoctor.knowledge.log_signs import AMD, COLLECTIVE_KERNEL, ECHO, ENDED
from hangdoctor.model import Log


def ending_line(job: Job) -> str | None:
    """The line in which a launcher or scheduler ended the job, unless it was started again and has worked since."""
    endings = set(job.log_search.matching(ENDED.alternatives))
    files = Files(logs_of(job))
    for log in logs_of(job) if endings else ():
        places = [at for at, line in enumerate(log.lines) if line in endings]
        if places and not files.goes_on_after(log, places[-1]):
            return log.lines[places[0]]
    return None


def _is_of_a_dead_worker(log: Log) -> bool:
    """torchrun ends the job with any worker, but its folder has none of its own lines. An echo shows that one ended."""
    if log.raised_at or not WORKERS_FOLDER.match(log.name):
        return bool(log.raised_at)
    last = parse_tracebacks(log.lines)[-1:]
    return any(ECHO.search(each.texts[-1]) and not goes_on(log.lines[each.end :]) for each in last)


def has_ended(job: Job) -> bool:
    """The watchdog saw it end, or its launcher or scheduler logged that. There is then nothing to attach to."""
    if job.capture.history:
        return job.capture.history.trigger == "ended"
    return not job.watched and (any(map(_is_of_a_dead_worker, logs_of(job))) or ending_line(job) is not None)


def has_amd_gpus(job: Job) -> bool:
    """By its tables and logs. Beside NVIDIA's GPUs, AMD's driver is taken to run only the screen."""
    drivers = [driver for host in job.hosts if (driver := host.snapshot.driver) and driver.gpus]
    if drivers or any(host.snapshot.xids for host in job.hosts):
        return any(driver.vendor == "amd" for driver in drivers)
    return bool(job.log_search.matching(AMD.alternatives))


def kernel_names(job: Job) -> list[str]:
    """Those that a GPU's debugger showed to be running. Collectives come last, since they wait for the others."""
    names = [] if job.watched else parse_kernels(job.log_search.lines)
    return sorted(names, key=lambda name: bool(COLLECTIVE_KERNEL.search(name)))


def kernel_name(job: Job) -> str | None:
    return next(iter(kernel_names(job)), None)
