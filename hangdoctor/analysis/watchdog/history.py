"""What a watchdog's history decides, where one look leaves it open."""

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


def without_a_stale_look(capture: Capture) -> Capture:
    """Of a job that died between two looks, only its logs and its dumps say why."""
    if not (capture.history and capture.history.trigger == "ended" and capture.history.stood_s is None):
        return capture

    def remains(old: Snapshot) -> Snapshot:
        dumps = tuple(each for each in old.flight_records if each.source != IN_MEMORY)
        return Snapshot(old.host, logs=old.logs, flight_records=dumps)

    return replace(capture, snapshots=tuple(map(remains, capture.snapshots)))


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
    """Something moves, or waits by design, and yet the job does not get on."""
    history = job.capture.history
    if history and (doubt := doubted_silence(history)):
        return Chain(End(Ranking.UNCLEAR, "unknown", doubt), chain.path)
    if not history or chain.end.ranking not in (Ranking.MOVING, Ranking.IDLE):
        return None
    if history.trigger == "step":
        reason = fact("end.step_stands", step=step_name(history), seconds=history.stood_s, shown=chain.end.reason)
    elif history.trigger == "collective":
        reason = fact("end.collective_expires", shown=chain.end.reason)
    else:
        return None
    return Chain(End(Ranking.UNCLEAR, "unknown", reason), chain.path)


def stalled_worker(job: Job) -> ThreadNode | None:
    """The thread that used to do the work, if it has stood for the timeout."""
    history = job.capture.history
    if not (history and history.trigger == "timeout" and (work := history.work)):
        return None
    proc = process_of(job, work.host, work.pid)
    return (
        next((each for each in proc.threads if each.record.tid == work.tid and not each.may_be_working), None)
        if proc
        else None
    )
