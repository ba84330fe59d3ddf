"""The evidence and the advice that go with a verdict: facts apart from guesses."""

import re
from collections.abc import Iterator

from hangdoctor.analysis.case import Case
from hangdoctor.analysis.resolve.collectives import unseen_ranks
from hangdoctor.analysis.scene import Scene
from hangdoctor.analysis.seen import samples_showed
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.catalog import remedies
from hangdoctor.model import Advice, Evidence, Verdict
from hangdoctor.model.phrases import duration, numbered

_MOST_FINDINGS = 3
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80
_IF_SLOW = {
    "socket_wait": "fetch in parallel and ahead of time (more DataLoader workers), or keep a local copy of the data",
    "storage_stall": "copy the data to a local disk, or read it in parallel and ahead of time",
    "sleeping": "if that sleep is not a deliberate limit, shorten it or wait on an event",
}


def _watching(case: Case, verdict: Verdict) -> Iterator[Evidence]:
    scene = case.scene
    if silence := scene.capture.silence:
        yield Evidence("seen", f"{silence.what} for {duration(silence.seconds)}")
    elif verdict.state == "hung" and scene.window_s:
        yield Evidence("seen", samples_showed(case))
    elif scene.samples > 1 and not scene.live and verdict.state != "progressing":
        yield Evidence("seen", f"it stands in the same place in {scene.samples} dumps")
    elif scene.samples == 1 and verdict.state == "unknown":
        yield Evidence("note", "one sample cannot show a hang; this is what holds if the job is hung")


def _mixed_bundles(scene: Scene) -> Iterator[Evidence]:
    starts = [host.snapshot.started_at for host in scene.hosts if host.snapshot.started_at]
    if starts and max(starts) - min(starts) > thresholds.LONG_STALL_S:
        yield Evidence(
            "note", f"these captures were made {duration(max(starts) - min(starts))} apart, and may not show one moment"
        )
    names = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT", "WORLD_SIZE")
    by_host = [[proc for proc in host.procs if proc.world] for host in scene.hosts]
    jobs = {tuple(procs[0].variables.get(name) for name in names) for procs in by_host if procs}
    hosts = [host.snapshot.host for host in scene.hosts if host.snapshot.live]
    if len(jobs) > 1 or len(set(hosts)) < len(hosts):
        yield Evidence(
            "note", "these captures may be of different jobs: their job ids or ports differ, or a host appears twice"
        )


def _gpu_notes(scene: Scene, verdict: Verdict) -> Iterator[Evidence]:
    gpus = {id(proc.gpu): proc.gpu for proc in scene.job if proc.gpu}.values()
    if slowed := [gpu.index for gpu in gpus if any((each.clock_events or 0) & _SLOWDOWNS for each in gpu.samples)]:
        yield Evidence("note", f"{numbered('GPU', slowed)}: clocks are held down by heat or the power supply")
    absent = next((driver.absent for host in scene.hosts if (driver := host.snapshot.driver) and driver.absent), None)
    if absent and verdict.state not in ("progressing", "idle"):
        yield Evidence("note", f"no GPU readings: {absent}")


def evidence(case: Case, verdict: Verdict) -> Iterator[Evidence]:
    scene, end = case.scene, case.end
    yield from _watching(case, verdict)
    if case.deciding and case.path:
        yield Evidence("seen", end.summary)
    if end.seen:
        yield Evidence("seen", end.seen)
    if verdict.state not in ("progressing", "idle"):
        guesses = [*(edge.inferred for _, edge in case.path if edge), *(task.wait.inferred for task in case.tasks)]
        for text in list(dict.fromkeys(filter(None, [*guesses, None if case.deciding else end.inferred])))[:4]:
            yield Evidence("inferred", text)
        call = case.tasks[-1].wait.sample.call if case.path and verdict.state != "slow" else None
        if call and call.expires_s and call.expires_s > 5 and end.cause != "sleeping":
            yield Evidence("note", f"that wait times out in {duration(call.expires_s)}")
    others = [
        each
        for each in case.findings
        if each is not case.deciding and (each.observed or verdict.state != "progressing")
    ]
    for finding in others[:_MOST_FINDINGS]:
        yield Evidence("seen" if finding.observed or finding.rule else "inferred", finding.text)
    for world in scene.worlds:
        if (missing := unseen_ranks(world)) and verdict.cause not in ("rank_exited", "rendezvous"):
            yield Evidence("note", f"not seen: {numbered('rank', missing)} of {world.size or 'this job'}")
    yield from _mixed_bundles(scene)
    yield from _gpu_notes(scene, verdict)


def _reach_the_rest(scene: Scene) -> str | None:
    for world in scene.worlds:
        if unseen_ranks(world) and len(scene.hosts) == 1 and not scene.capture.gaps:
            first = world.members[0]
            if job := first.variables.get("SLURM_JOB_ID"):
                return f"to see every rank: hangdoctor attach --slurm {job}"
            script = next((word.rpartition("/")[2] for word in first.record.command if word.endswith(".py")), "")
            match = script if re.fullmatch(r"[\w.-]+", script) else "REGEX"
            return f"to see every rank: hangdoctor attach --hosts HOSTS --match {match}"
    return None


def _next(case: Case, verdict: Verdict) -> str | None:
    scene = case.scene
    if not scene.live:
        settled = verdict.state == "progressing" or verdict.cause == "gpu_context"
        return (
            None
            if settled
            else "to settle it, run this while the job is stuck: hangdoctor attach PID (or --slurm JOBID)"
        )
    if reach := _reach_the_rest(scene):
        return reach
    if verdict.cause == "transport" and not any(
        host.snapshot.ras or host.snapshot.flight_records for host in scene.hosts
    ):
        return "with NCCL, `hangdoctor attach PID --ask-nccl` shows each rank's last collective"
    short = verdict.state == "hung" and not verdict.proven and (verdict.stalled_s or 0) <= thresholds.LONG_STALL_S
    if (short and verdict.cause not in ("stopped", "zombie")) or verdict.state == "unknown":
        return "a healthy job can look like this for a while; to be surer, watch longer: --window 60"
    return None


def advice(case: Case, verdict: Verdict) -> Iterator[Advice]:
    if verdict.state == "slow":
        yield Advice("fix", _IF_SLOW[verdict.cause or ""])
    elif remedy := remedies().get(verdict.cause or "unknown"):
        own = case.deciding.now if case.deciding else case.end.now
        yield Advice("now", own or remedy.now.replace("{pid}", str(verdict.culprit.pid or "PID")))
        yield Advice("fix", remedy.fix)
    if text := _next(case, verdict):
        yield Advice("next", text)
