"""Which processes are shown to be one job. `--kill` ends these, so a variable that may be inherited is no evidence."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator

from hangdoctor.observe.job.process_kinds import Traits
from hangdoctor.system import procfs

_WORKER_TITLE = re.compile(r"pt_data_worker|VLLM::|sglang::")
_WORKER_COMMAND = re.compile(r"multiprocess(ing)?\.(spawn|forkserver|resource_tracker)|loky\.backend")


class Kinship:
    def __init__(self, traits: Traits) -> None:
        self._traits, self._table, self._stats = traits, traits.table, traits.table.stats
        self._runs = functools.cache(self._find_runs)

    def upwards(self, pids: Iterable[int]) -> list[int]:
        """These, and the parents that they work for. It reads few processes, so it is unlikely to block."""
        found = list(pids)
        for pid in found:
            found += [each for each in self._owner(pid) if each not in found]
        return found

    def job(self, pids: Iterable[int], earlier: Collection[int] = ()) -> list[int]:
        """The job is these and their descendants. `earlier` are launchers that were shown to be such before."""
        job, asked = dict.fromkeys(pids), set[int]()
        while fresh := [pid for pid in job if pid not in asked]:
            asked.update(fresh)
            for pid in fresh:
                job |= dict.fromkeys([*self._owner(pid), *self._twins(pid), *self._siblings(pid)])
            inside = set(self._table.family(job))
            job |= dict.fromkeys(self._connected(inside))
            for parent in {self._stats[each].parent for pid in job for each in (pid, self._outermost(pid))}:
                if parent in self._stats and self._is_launcher(parent, inside, parent in earlier):
                    job[parent] = None
        return list(job)

    def witnesses(self, pids: Iterable[int]) -> Iterator[int]:
        """Parents that know what became of a dead process or a missing rank. Worth reading, but not shown to belong."""
        traits = self._traits
        for pid in pids:
            stat, parent = self._stats[pid], self._parent(pid)
            if parent is None or traits.is_shell(parent) or traits.is_service(parent):
                continue
            is_last_rank = traits.world(pid) and traits.rank(pid) != traits.rank(parent) and self._runs(parent) == [pid]
            if is_last_rank or (stat.ended and stat.session == self._stats[parent].session):
                yield parent

    def _parent(self, pid: int) -> int | None:
        return parent if (parent := self._stats[pid].parent) in self._stats else None

    def _is_worker(self, pid: int) -> bool:
        """A part of its parent's program."""
        traits, stat, parent = self._traits, self._stats[pid], self._parent(pid)
        if parent is None or traits.is_shell(parent) or traits.is_service(parent):
            return False
        if _WORKER_TITLE.match(stat.name) or _WORKER_COMMAND.search(" ".join(traits.command(pid))):
            return stat.session == self._stats[parent].session or self._is_fork_of(pid, parent)
        return self._is_fork_of(pid, parent)

    def _is_fork_of(self, pid: int, other: int) -> bool:
        # The addresses in auxv are drawn anew at each exec, so they tell two runs of one command apart.
        return (
            self._stats[pid].forked
            and self._traits.command(pid) == self._traits.command(other)
            and procfs.read(f"/proc/{pid}/auxv") == procfs.read(f"/proc/{other}/auxv")
        )

    def _find_runs(self, parent: int) -> list[int]:
        """Its children, less those that are no work of their own: the dead, its workers, a pause, a `| tee`."""
        children = [pid for pid in self._table.children.get(parent, ()) if not self._stats[pid].ended]
        if self._stats[parent].name == "hangdoctor-run":
            return [pid for pid in children if not self._stats[pid].name.startswith("hangdoctor")]
        outputs = {procfs.link(f"/proc/{pid}/fd/{fd}") for pid in self._table.family(children) for fd in (1, 2)}
        pipes = {each for each in outputs if each.startswith("pipe:")}

        def is_filter(pid: int) -> bool:
            return procfs.link(f"/proc/{pid}/fd/0") in pipes and not self._traits.is_python(pid)

        return [
            pid for pid in children if not (self._stats[pid].name == "sleep" or is_filter(pid) or self._is_worker(pid))
        ]

    def _is_wrapper(self, pid: int) -> bool:
        """A script, `timeout` or the like, around a single program."""
        traits = self._traits
        if traits.is_service(pid) or traits.is_interactive(pid) or traits.is_known_launcher(pid):
            return False
        return (self._stats[pid].name == "hangdoctor-run" or not traits.is_python(pid)) and len(self._runs(pid)) == 1

    def _outermost(self, pid: int) -> int:
        while (parent := self._parent(pid)) and self._is_wrapper(parent) and self._runs(parent) == [pid]:
            pid = parent
        return pid

    def _innermost(self, pid: int) -> int:
        while self._is_wrapper(pid):
            (pid,) = self._runs(pid)
        return pid

    def _owner(self, pid: int) -> Iterator[int]:
        """The program whose worker or helper it is, or the well-known launcher that started it."""
        traits, parent = self._traits, self._parent(pid)
        if parent is None:
            return
        if self._is_worker(pid):
            yield parent
        elif (above := self._parent(self._outermost(pid))) is None:
            return
        elif traits.is_known_launcher(above):
            # As a container's first process it also adopts the orphans of others.
            if above != 1 or traits.rank(pid) != traits.rank(above):
                yield above
        elif (
            self._is_joined_rank(above) and traits.rank(above) == traits.rank(pid) and not traits.is_interactive(above)
        ):
            yield above

    def _is_joined_rank(self, pid: int) -> bool:
        return not self._traits.is_service(pid) and bool(self._traits.world(pid)) and self._traits.is_at_its_store(pid)

    def _twins(self, pid: int) -> Iterator[int]:
        """Workers that were orphaned together."""
        stat = self._stats[pid]
        if stat.forked and stat.resident_bytes and not (self._traits.is_shell(pid) or self._traits.is_service(pid)):
            for other in self._table.children[stat.parent]:
                if self._stats[other].session == stat.session and self._is_fork_of(other, pid):
                    yield other

    def _siblings(self, pid: int) -> list[int]:
        """The ranks that one script or one Slurm step started with it, each under a number of its own."""
        traits, outer, own = self._traits, self._outermost(pid), self._innermost(pid)
        parent = self._parent(outer)
        if parent is None or traits.is_interactive(parent):
            return []
        is_step = self._stats[parent].name.startswith("slurmstepd")
        # A container's first process may be the script, but what it has adopted comes from other sessions.
        is_entry_script = parent == 1 and traits.is_shell(1) and self._stats[outer].session == self._stats[1].session
        if (traits.is_service(parent) and not (is_step or is_entry_script)) or not traits.world(own):
            return []
        inner = {child: self._innermost(child) for child in self._runs(parent)}
        ranks = {
            child: traits.rank(each)
            for child, each in inner.items()
            if traits.world(each) == traits.world(own)
            and not traits.is_shell(each)
            and (is_step or traits.program(each) == traits.program(own))
        }
        # A number that comes twice was inherited, or these are several jobs.
        return list(ranks) if outer in ranks and len(set(ranks.values())) == len(ranks) > 1 else []

    def _connected(self, inside: set[int]) -> Iterator[int]:
        """Ranks of other numbers, whoever started them, that are connected to the job's ranks or to their store."""
        traits = self._traits
        ours = [pid for pid in inside if traits.world(pid) and traits.connections(pid)]
        users, taken = {procfs.owner(pid) for pid in ours}, {traits.rank(pid) for pid in ours}
        for other, stat in self._stats.items() if ours else ():
            if other in inside or not stat.resident_bytes or procfs.owner(other) not in users:
                continue
            if traits.is_shell(other) or traits.is_service(other) or traits.rank(other) in taken:
                continue
            if any(traits.world(pid) == traits.world(other) and self._are_connected(pid, other) for pid in ours):
                yield other

    def _are_connected(self, pid: int, other: int) -> bool:
        traits = self._traits
        if procfs.link(f"/proc/{pid}/ns/net") != procfs.link(f"/proc/{other}/ns/net"):
            return False
        directly = any(each.peer_inode in traits.connections(other) for each in traits.connections(pid).values())
        return directly or (traits.is_at_its_store(pid) and traits.is_at_its_store(other))

    def _is_launcher(self, pid: int, inside: set[int], was_shown: bool) -> bool:
        """Any other parent is the launcher if it numbered its children, and runs nothing else."""
        traits = self._traits
        if traits.is_service(pid) or traits.is_interactive(pid):
            return False
        # Whoever started a watchdog waits for its exit status.
        if any(self._stats[child].name.startswith("hangdoctor") for child in self._table.children[pid]):
            return False
        runs = [self._innermost(child) for child in self._runs(pid)]
        if not runs or not inside.issuperset(runs):
            return False
        ranks = {traits.rank(each) for each in runs if traits.world(each)}
        # Lightning's rank 0 starts the others by running its own script again.
        starts_itself = traits.program(pid) == traits.program(runs[0]) and bool(ranks - {traits.rank(pid)})
        return was_shown or len(ranks) > 1 or starts_itself
