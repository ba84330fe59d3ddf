"""Chooses the advice for a cause: that of the libraries on the chain's stacks, and else the cause's own."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.analysis.parties import crashes
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import toml
from hangdoctor.knowledge.catalog import Remedy, library_remedy, remedies, xid_meanings
from hangdoctor.knowledge.libraries import LibraryRemedy
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Advice, Cause, Frame, Gpu
from hangdoctor.phrases import joined
from hangdoctor.report.advice.circumstances import fitting
from hangdoctor.report.advice.missing import ended_on_an_exception
from hangdoctor.report.wording.crashes import crashed_process
from hangdoctor.report.wording.guards import lone_call
from hangdoctor.report.wording.hardware import is_on_amd
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.sentences import gpu_address, say

_MOST_RANKS = 16
_CAUSES_OF_RANKS = ("rank_mismatch", "rank_exited", "rendezvous", "transport")
# Records of collectives are torch's, also where no stack was read.
_TORCH_FRAME = Frame("", "torch/distributed/distributed_c10d.py")
# A reset must spare other people's jobs.
_BEFORE_A_RESET = "end the job and drain the host of other jobs"
ADVICE_BY_ENDING = {f"end.{key}": row for key, row in toml.own_file("report/advice/endings.toml")["end"].items()}


def _library_frames(threads: Iterable[ThreadNode]) -> list[Frame]:
    frames: list[Frame] = []
    for thread in threads:
        frames += thread.proc.host.stack(thread.wait.sample.native)
        frames += (frame for frame in thread.wait.stack if owner(frame.file or "") != "user")
    return frames


def _from_libraries(analysis: Analysis, cause: Cause) -> LibraryRemedy:
    chain, job = analysis.chain, analysis.job
    ranks = [proc for group in job.groups for proc in group.members[:_MOST_RANKS]] if cause in _CAUSES_OF_RANKS else []
    # A dead child or a native program has no frames to go by.
    last_with_frames = [thread for thread in chain.threads if thread.wait.stack][-1:]
    ends = [*chain.threads[-1:], *last_with_frames, *(communicating(proc) or proc.main for proc in ranks)]
    on_the_way = _library_frames(reversed(chain.threads))
    if any(group.source != "communicators" for group in chain.recorded_groups):
        on_the_way.append(_TORCH_FRAME)
    remedy = library_remedy(cause, _library_frames(ends), on_the_way, is_on_amd(job))
    if remedy.now or remedy.fix:
        return remedy
    # On a GPU a rank waits on a line of its own, and only its other threads show the library.
    return library_remedy(cause, [], _library_frames(thread for proc in ranks for thread in proc.threads), on_amd=False)


def _for_own_peer(analysis: Analysis) -> str | None:
    """Return advice for a silent peer that is part of the job, where there is no server to check."""
    thread = analysis.chain.threads[-1] if analysis.chain.threads else None
    if thread is None or analysis.conclusion.cause != "socket_wait" or analysis.deciding:
        return None
    peers = {socket_peer(analysis.job, thread.proc, file) for file in thread.wait.files if file.socket}
    if peers == {thread.proc}:
        return "restart the job: the peer is this same process, which cannot answer while it waits"
    peer = peers.pop() if len(peers) == 1 else None
    if peer and peer.record.in_job:
        return f"the peer is {label(peer)}, part of this job; add --all to see what it is doing instead"
    return None


def _values(fact: Fact, name: str) -> Iterator[object]:
    """Yield each value of that name, in the fact and in the facts within it."""
    for key, value in fact.values.items():
        if isinstance(value, Fact):
            yield from _values(value, name)
        elif key == name:
            yield value


def _blamed_gpu(analysis: Analysis) -> Gpu | None:
    """Return the GPU that the deciding finding names. The culprit's GPU is no substitute: it may use several."""
    if analysis.deciding is None:
        return None
    index = next(_values(analysis.deciding.fact, "index"), None)
    hosts = (host for host in analysis.job.hosts if host.snapshot.host == analysis.conclusion.culprit.host)
    gpus = [gpu for host in hosts for gpu in host.gpus if gpu.index == index]
    return gpus[0] if len(gpus) == 1 else None


def _asks_for_a_reset(finding: Finding) -> bool:
    """Return whether the finding is of an Xid that a restart of the job does not clear."""
    codes = (code for code in _values(finding.fact, "code") if isinstance(code, int))
    meanings = filter(None, map(xid_meanings().get, codes))
    return finding.cause == "gpu_fault" and any(not meaning.contained for meaning in meanings)


def _now(analysis: Analysis, remedy: Remedy, library: LibraryRemedy) -> str | None:
    """Return what to do about this run, if it is not over."""
    verdict = analysis.conclusion
    if own := analysis.deciding.now if analysis.deciding else analysis.chain.end.now:
        is_a_reset = analysis.deciding and _asks_for_a_reset(analysis.deciding)
        return f"{_BEFORE_A_RESET}; then {say(own)}" if is_a_reset else say(own)
    if analysis.has_ended and not remedy.outlasts:
        return None
    pid, gpu = str(verdict.culprit.pid or "PID"), gpu_address(_blamed_gpu(analysis))  # each one word for the shell
    usual = fitting(library.now or remedy.now, analysis).replace("{pid}", pid).replace("{gpu}", gpu)
    now = _for_own_peer(analysis) or usual
    is_unsure = verdict.state == "unknown" and verdict.cause != "gpu_context" and not remedy.outlasts
    return f"if it is hung: {now}" if is_unsure else now


def _fix(analysis: Analysis, remedy: Remedy, library: LibraryRemedy) -> str | None:
    """Return what to change in the code."""
    if ended_on_an_exception(analysis):
        return None
    fix = lone_call(analysis) or say(analysis.comparison.fix) or fitting(library.fix or remedy.fix, analysis)
    if (crashed := crashed_process(analysis)) and (exception := crashes.error_of(crashed)):
        return joined("; ", f"fix the {exception} first", fix)
    return fix


def _for_cause(analysis: Analysis, cause: Cause, remedy: Remedy) -> Iterator[Advice]:
    """Yield the most particular advice: the analysis's own, a library's, the ending's, or last the cause's."""
    if not analysis.deciding:
        remedy = replace(remedy, **ADVICE_BY_ENDING.get(analysis.chain.end.reason.key, {}))
    library = _from_libraries(analysis, cause)
    if now := _now(analysis, remedy, library):
        yield Advice("now", now)
    if fix := _fix(analysis, remedy, library):
        yield Advice("fix", fix)


def remedy_for(analysis: Analysis) -> Iterator[Advice]:
    verdict = analysis.conclusion
    remedy = remedies().get(verdict.cause) if verdict.cause else None
    if remedy and verdict.state == "slow":
        if fix := fitting(remedy.if_slow, analysis):
            yield Advice("fix", fix)
    elif remedy and verdict.cause:
        yield from _for_cause(analysis, verdict.cause, remedy)
    elif analysis.chain.end.now and not analysis.deciding:
        yield Advice("now", say(analysis.chain.end.now))
