"""Chooses the advice for a cause: that of the libraries on the chain's stacks, and else the cause's own."""

import functools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import toml
from hangdoctor.knowledge.catalog import Remedy, library_remedy, remedies
from hangdoctor.knowledge.libraries import LibraryRemedy
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Advice, Cause, Frame
from hangdoctor.report.advice.missing import ended_on_an_exception
from hangdoctor.report.advice.resets import asks_for_a_reset, blamed_gpu
from hangdoctor.report.wording.guards import lone_call
from hangdoctor.report.wording.hardware import is_on_amd, is_on_cpus
from hangdoctor.report.wording.names import label
from hangdoctor.report.wording.sentences import gpu_address, say

_MOST_RANKS = 16
_OF_RANKS = ("rank_mismatch", "rank_exited", "rendezvous", "transport")
# Records of collectives are torch's, also where no stack was read.
_RECORDER = Frame("", "torch/distributed/distributed_c10d.py")
_IF_SLOW = {
    "socket_wait": "fetch in parallel and ahead of time{loader}, or keep a local copy of the data",
    "storage_stall": "copy the data to a local disk, or read it in parallel and ahead of time",
    "sleeping": "if that sleep is not a deliberate limit, shorten it or wait on an event",
}
_BEFORE_A_RESET = "end the job and drain the host of other jobs"
_WITHOUT_GPUS = Remedy(
    "check the network between the ranks' hosts, and any firewall in it",
    "pin GLOO_SOCKET_IFNAME to an interface that every host can reach",
    outlasts=True,
)


def _frames(threads: Iterable[ThreadNode]) -> Iterator[Frame]:
    for each in threads:
        yield from each.proc.host.stack(each.wait.sample.native)
        yield from (frame for frame in each.wait.stack if owner(frame.file or "") != "user")


def _from_libraries(analysis: Analysis, cause: Cause) -> LibraryRemedy:
    chain, job = analysis.chain, analysis.job
    ranks = [proc for group in job.groups for proc in group.members[:_MOST_RANKS]] if cause in _OF_RANKS else []
    # A dead child or a native program has no frames to go by.
    last = [each for each in chain.threads if each.wait.stack][-1:]
    ends = [*chain.threads[-1:], *last, *(communicating(proc) or proc.main for proc in ranks)]
    recorder = [_RECORDER] if chain.recorded_groups else []
    found = library_remedy(cause, list(_frames(ends)), [*_frames(reversed(chain.threads)), *recorder], is_on_amd(job))
    if found.now or found.fix:
        return found
    # On a GPU a rank waits on a line of its own, and only its other threads show the library.
    return library_remedy(cause, [], list(_frames(thread for proc in ranks for thread in proc.threads)), False)


def _for_own_peer(analysis: Analysis) -> str | None:
    """Where the peer that does not answer is part of the job, there is no server to check."""
    thread = analysis.chain.threads[-1] if analysis.chain.threads else None
    if thread is None or analysis.conclusion.cause != "socket_wait" or analysis.deciding:
        return None
    peers = {socket_peer(analysis.job, thread.proc, file) for file in thread.wait.files if file.socket}
    if peers == {thread.proc}:
        return "the peer is this same process, which cannot answer while it waits; restart it"
    if len(peers) == 1 and (peer := peers.pop()) and peer.record.in_job:
        return f"the peer is {label(peer)}, part of this job; --all shows what it does instead of answering"
    return None


@functools.cache
def advice_by_ending() -> dict[str, dict[str, str]]:
    return {f"end.{key}": row for key, row in toml.own_file("report/advice/endings.toml")["end"].items()}


def _filled(analysis: Analysis, advice: str) -> str:
    """Return a table's advice with the culprit's PID and GPU in it, each as one word for the shell."""
    pid = str(analysis.conclusion.culprit.pid or "PID")
    return advice.replace("{pid}", pid).replace("{gpu}", gpu_address(blamed_gpu(analysis)))


def _for_cause(analysis: Analysis, cause: Cause, remedy: Remedy) -> Iterator[Advice]:
    """The most particular advice wins: the analysis's own, a library's, the ending's, and last the cause's."""
    verdict, end = analysis.conclusion, analysis.chain.end
    if cause == "transport" and is_on_cpus(analysis.job):
        remedy = _WITHOUT_GPUS
    elif not analysis.deciding:
        remedy = replace(remedy, **advice_by_ending().get(end.reason.key, {}))
    theirs = _from_libraries(analysis, cause)
    now = _for_own_peer(analysis) or _filled(analysis, theirs.now or remedy.now)
    if own := analysis.deciding.now if analysis.deciding else end.now:
        is_a_reset = analysis.deciding and asks_for_a_reset(analysis.deciding)
        yield Advice("now", f"{_BEFORE_A_RESET}; then {say(own)}" if is_a_reset else say(own))
    elif remedy.outlasts or not analysis.has_ended:
        is_unsure = verdict.state == "unknown" and cause != "gpu_context" and not remedy.outlasts
        yield Advice("now", f"if it is hung: {now}" if is_unsure else now)
    if not ended_on_an_exception(analysis):
        yield Advice("fix", lone_call(analysis) or theirs.fix or remedy.fix)


def remedy_for(analysis: Analysis) -> Iterator[Advice]:
    verdict = analysis.conclusion
    if verdict.state == "slow":
        loader = " (more DataLoader workers)" if verdict.waits_in == "dataloader" else ""
        yield Advice("fix", _IF_SLOW[verdict.cause or ""].format(loader=loader))
    elif verdict.cause and (remedy := remedies().get(verdict.cause)):
        yield from _for_cause(analysis, verdict.cause, remedy)
    elif analysis.chain.end.now and not analysis.deciding:
        yield Advice("now", say(analysis.chain.end.now))
