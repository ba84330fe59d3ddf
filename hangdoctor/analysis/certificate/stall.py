"""Whether a wait can still end: the premises `read`, `still` and `no way out`, over all who could end it.

Every node is taken to be stuck until something frees it, which is how a cycle of waits comes out as stuck.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, stillness, timers
from hangdoctor.analysis.certificate.terms import Claim, Objection
from hangdoctor.analysis.certificate.wakers import Wakers, wakers_of
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, TaskNode, ThreadNode
from hangdoctor.knowledge import thresholds

_FOR_AN_ITEM = ("queue", "lock", "channel", "socket", "pipe_read", "pipe_write", "event_loop", "file_lock")


def _stays_in_its_wait(thread: ThreadNode) -> bool:
    """Return whether a thread did not run between the last two samples, or its library only waited again."""
    if thread.has("rearms") or isinstance(thread, TaskNode):
        return True
    before, now = (wait.sample for wait in thread.waits[-2:])
    # Without scheduler counts, each sample must itself show the wait.
    if now.runs is None:
        return now.lock is not None and (before.lock, before.cpu_s) == (now.lock, now.cpu_s)
    return before.runs == now.runs and now.state != "R"


def _awaits_each_item(thread: ThreadNode) -> bool:
    """Return whether a thread waits for the next of many things, and not for some work to be finished."""
    awaits_one_event = thread.has("event") and progress.enclosing_loop(thread) is None
    return thread.mechanism in _FOR_AN_ITEM and not awaits_one_event


class Stall:
    """The nodes that could end the waits of `starts`, and which of them are stuck."""

    def __init__(self, job: Job, claim: Claim, starts: Iterable[Node]) -> None:
        self._job, self._on_chain = job, set(claim.path)
        self._first = claim.threads[0]
        self._notices_feeding = any(map(_awaits_each_item, claim.threads))
        """An iteration of a feeder's outer loop would wake a thread of the chain, so it cannot pass without a trace."""
        self._waiters_left_s = timers.waiters_left_s(job, claim)
        self.wakers: dict[Node, Wakers] = {}
        self._waiters: dict[Node, list[Node]] = defaultdict(list)
        self._explore(starts)
        objected = [node for node, wakers in self.wakers.items() if wakers.objection]
        unsure = objected + [node for node, wakers in self.wakers.items() if wakers.outside]
        unnamed = [node for node, wakers in self.wakers.items() if not wakers.is_named]
        self._open = self._spread(unsure, needs_all=("all", "maybe all"), among=self.wakers)
        self._unproven = self._spread(unsure + unnamed, needs_all=("all", "maybe all"), among=self.wakers)
        self._free = self._spread(objected, needs_all=("all",), among=self._open)

    def _explore(self, starts: Iterable[Node]) -> None:
        pending = list(starts)
        for node in pending:
            if node in self.wakers:
                continue
            wakers = wakers_of(self._job, node)
            if isinstance(node, ThreadNode) and not node.has("halted"):
                wakers = self._with_own_state(node, wakers)
            parties = () if wakers.objection else tuple(dict.fromkeys(wakers.parties))
            self.wakers[node] = wakers._replace(parties=parties)
            for party in parties:
                self._waiters[party].append(node)
            pending += parties

    def _moves(self, thread: ThreadNode, wakers: Wakers) -> Objection | None:
        is_a_packages_helper = thread is not thread.proc.main and not progress.runs_user_code(thread)
        if is_a_packages_helper and thread not in self._on_chain and progress.pauses(thread):
            # A package's loop can never be read in full, and nearly every job has such a thread.
            return stillness.at_work(thread) if activity.does_work(thread) else None
        may_only_be_near = thread not in self._on_chain and not thread.serves
        if may_only_be_near and activity.is_periodic(thread) and activity.keeps_its_state(thread):
            # The loop changes nothing that can be read. Whatever it asks of the outside is like a slow peer.
            return None
        if self._notices_feeding and thread is not self._first and activity.only_polls(thread):
            return None
        is_one_wait = not any(stillness.began_later(party, thread) for party in wakers.parties)
        return stillness.moves(self._job, thread, leads_on=wakers.is_named and bool(wakers.parties) and is_one_wait)

    def _with_own_state(self, thread: ThreadNode, wakers: Wakers) -> Wakers:
        """Return the wakers, with what the thread's own samples and timers add to them."""
        if stillness.was_not_examined(thread.proc):
            computes = (thread.share("cpu_s") or 0) >= thresholds.POOL_BUSY_SHARE
            objection = stillness.at_work(thread) if computes else None
            return Wakers(outside=fact("outside.process", who=thread.proc), objection=objection)
        objection = stillness.unread(thread) or self._moves(thread, wakers)
        objection = objection or timers.pending(self._job, thread, self._waiters_left_s) or wakers.objection
        if objection:
            return Wakers(objection=objection)
        if not thread.proc.record.in_job:
            # The peers of a process outside the job were not sought.
            return wakers._replace(outside=fact("outside.process", who=thread.proc))
        rearms = timers.only_rearms(thread)
        if timers.may_time_out(thread) or not (rearms or _stays_in_its_wait(thread)):
            return wakers._replace(outside=wakers.outside or fact("outside.timeout", who=thread))
        # A proof needs waits with no timeout.
        return wakers._replace(is_named=False) if rearms else wakers

    def _spread(self, seeds: list[Node], needs_all: tuple[str, ...], among: Collection[Node]) -> dict[Node, Node]:
        """Return each node that the seeds set free, with the seed that does so. Only nodes in `among` can be freed."""
        freed_by = {seed: seed for seed in seeds}
        still_stuck = {node: len(wakers.parties) for node, wakers in self.wakers.items()}
        pending = list(freed_by)
        for node in pending:
            for waiter in self._waiters.get(node, ()):
                still_stuck[waiter] -= 1
                if waiter in freed_by or waiter not in among:
                    continue
                if self.wakers[waiter].needs not in needs_all or not still_stuck[waiter]:
                    freed_by[waiter] = freed_by[node]
                    pending.append(waiter)
        return freed_by

    def objection_to(self, node: Node) -> Objection | None:
        return self.wakers[self._free[node]].objection if node in self._free else None

    def outside_of(self, node: Node) -> Fact | None:
        """Return what cannot be read and may end a node's wait. None if the wait is closed."""
        if node not in self._open:
            return None
        beyond = (self.wakers[witness].outside for witness in self.witnesses([node])[::-1])
        return next(filter(None, beyond), None) or fact("outside.other_threads", who=node)

    def is_proven(self, node: Node) -> bool:
        return node not in self._unproven

    def witnesses(self, starts: Iterable[Node]) -> list[Node]:
        """Return the stuck nodes on which the stall of `starts` rests. Where all parties are needed, one will do."""
        witnesses = list(dict.fromkeys(starts))
        known = set(witnesses)
        for node in witnesses:
            wakers = self.wakers[node]
            parties = [party for party in wakers.parties if party not in self._free]
            if wakers.needs == "all" or (wakers.needs == "maybe all" and node not in self._open):
                # Prefer a party whose wait is closed, and then a party on the chain.
                parties.sort(key=lambda party: (party in self._open, party not in self._on_chain))
                parties = parties[:1]
            witnesses += [party for party in parties if party not in known]
            known.update(parties)
        return witnesses
