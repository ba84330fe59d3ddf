"""Waits for a child that is gone: for its pipes, which another process keeps open, or for the news of its end."""

from collections.abc import Iterable

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import absences
from hangdoctor.analysis.resolve.base import leads_on
from hangdoctor.model import Cause


def kept_open(thread: ThreadNode, keeper: ProcessNode, seen: Fact | None = None) -> End:
    """Return the end of a read from a pipe whose writing end is with a process that has nothing to write."""
    cause: Cause = "sleeping" if keeper.main.mechanism == "sleep" else "queue_starved"
    if keeper.record.in_job and keeper.record.forked:
        reason, now = fact("end.pipe_inherited", who=thread, keeper=keeper), None
    else:
        reason = fact("end.pipe_kept_open", who=thread, keeper=keeper)
        now = fact("now.end_keeper", pid=keeper.record.pid)
    return End(Ranking.STUCK, cause, reason, blame=keeper.main, seen=seen, now=now)


def _edges_to_keepers(thread: ThreadNode, keepers: Iterable[ProcessNode]) -> Iterable[Edge]:
    for keeper in keepers:
        end = kept_open(thread, keeper, fact("seen.child_gone", who=thread))
        yield Edge(keeper.main, relation=fact("relation.kept_open"), end_if_target_idles=end)


def awaited_child(thread: ThreadNode) -> Need | None:
    """Return the need of a wait for a child that has ended, or None for any other wait."""
    if not absences.awaits_departed_child(thread):
        return None
    if keepers := absences.pipe_keepers(thread):
        return leads_on(_edges_to_keepers(thread, keepers))
    reason, why = fact("end.child_gone", who=thread), fact("inferred.exit_missed")
    return Need(End(Ranking.STUCK, "queue_starved", reason, fact("thing.gone", kin=fact("word.child")), inferred=why))
