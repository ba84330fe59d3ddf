"""What a watchdog's history decides, where one check leaves the verdict open."""

from msgspec.structs import replace

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.watchdog.work import process_of
from hangdoctor.model import IN_MEMORY, Capture, History, Snapshot


def step_name(history: History) -> Fact:
    step = history.step
    if step is None or step.kind != "counter":
        return fact("word.requests" if step and step.kind == "requests" else "word.collectives")
    return fact("word.counter", name=step.name.removeprefix("self."), value=history.value)


def _logs_and_dumps(snapshot: Snapshot) -> Snapshot:
    dumps = tuple(record for record in snapshot.flight_records if record.source != IN_MEMORY)
    return Snapshot(snapshot.host, logs=snapshot.logs, flight_records=dumps)


def without_stale_samples(capture: Capture) -> Capture:
    """Drop the samples of a job that died between two checks. Only its logs and its dumps say why."""
    if capture.history and capture.history.trigger == "ended" and capture.history.stood_s is None:
        return replace(capture, snapshots=tuple(map(_logs_and_dumps, capture.snapshots)))
    return capture


def singled_out(job: Job) -> list[ThreadNode]:
    """Return the main thread of the one process that a watchdog asks about, if it asks about only one."""
    history = job.capture.history
    if history is None or history.trigger != "member":
        return []
    return [proc.main for proc in job.members if proc.record.pid == history.member]


def doubted_silence(history: History) -> Fact | None:
    """Return why declared progress that is missing shows no hang, if the bundle was written for that."""
    silence = history.silence
    if history.trigger != "silence" or silence is None:
        return None
    shown = fact("seen.step_moves", step=step_name(history)) if history.step else fact("seen.not_stalled")
    key = "end.silence_alone" if silence.was_ever_seen else "end.never_declared"
    return fact(key, what=silence.what, seconds=silence.seconds, shown=shown)


def overdue(job: Job, chain: Chain) -> Chain | None:
    """Return the chain with an unclear end, if the job makes no progress although a thread moves or waits by design."""
    if (history := job.capture.history) is None:
        return None
    reason, looks_healthy = doubted_silence(history), chain.end.ranking in (Ranking.MOVING, Ranking.IDLE)
    if looks_healthy and history.trigger == "step":
        reason = fact("end.step_stands", step=step_name(history), seconds=history.stood_s, shown=chain.end.reason)
    elif looks_healthy and history.trigger == "collective":
        reason = fact("end.collective_expires", shown=chain.end.reason)
    return Chain(End(Ranking.UNCLEAR, "unknown", reason), chain.path) if reason else None


def stalled_worker(job: Job) -> ThreadNode | None:
    """Return the thread that used to do the work, if it has not worked for the timeout."""
    history = job.capture.history
    if history is None or history.trigger != "timeout" or history.work is None:
        return None
    proc = process_of(job, history.work.host, history.work.pid)
    thread = proc.by_tid.get(history.work.tid) if proc else None
    return thread if thread and not thread.may_be_working else None
