"""Finds the processes of one job. `--kill` ends these, so a variable that may be inherited is not evidence enough."""

import functools
from collections.abc import Collection, Iterable, Iterator

from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.system import procfs

_WORKER_TITLE = AnyOf(lambda library: library.processes.worker_titles)
_WORKER_COMMAND = AnyOf(lambda library: library.processes.worker_commands)


class Relations:
    def __init__(self, kinds: ProcessKinds) -> None:
        self._kinds, self._table, self._stats = kinds, kinds.table, kinds.table.stats
        self._programs_under = functools.cache(self._find_programs_under)

    def with_owners(self, pids: Iterable[int]) -> list[int]:
        """These, and the parents that they work for. It reads few processes, so it is unlikely to block."""
        found = list(pids)
        for pid in found:
            found += [each for each in self._owner(pid) if each not in found]
        return found

    def job(self, pids: Iterable[int], earlier: Collection[int] = ()) -> list[int]:
        """The roots of the job that `pids` belong to. `earlier` were found to be its launchers before."""
        job, asked = dict.fromkeys(pids), set[int]()
        while fresh := [pid for pid in job if pid not in asked]:
            asked.update(fresh)
            for pid in fresh:
                job |= dict.fromkeys([*self._owner(pid), *self._orphaned_together(pid), *self._sibling_ranks(pid)])
            inside = set(self._table.family(job))
            job |= dict.fromkeys(self._connected_ranks(inside))
            for parent in {self._stats[each].parent for pid in job for each in (pid, self._outermost(pid))}:
                if parent in self._stats and self._is_launcher(parent, inside, parent in earlier):
                    job[parent] = None
        return list(job)

    def informative_parents(self, pids: Iterable[int]) -> Iterator[int]:
        """Parents that may hold the exit status of a dead process or missing rank. They are read, but never killed."""
        kinds = self._kinds
        for pid in pids:
            stat, parent = self._stats[pid], self._parent(pid)
            if parent is None or kinds.is_shell(parent) or kinds.is_service(parent):
                continue
            is_last_rank = (
                kinds.job_identity(pid)
                and kinds.rank(pid) != kinds.rank(parent)
                and self._programs_under(parent) == [pid]
            )
            if is_last_rank or (stat.ended and stat.session == self._stats[parent].session):
                yield parent

    def _parent(self, pid: int) -> int | None:
        return parent if (parent := self._stats[pid].parent) in self._stats else None

    def _is_worker(self, pid: int) -> bool:
        """Whether it is a worker of its parent's program: a fork, or a known kind of spawned worker."""
        kinds, stat, parent = self._kinds, self._stats[pid], self._parent(pid)
        if parent is None or kinds.is_shell(parent) or kinds.is_service(parent):
            return False
        if _WORKER_TITLE.match(stat.name) or _WORKER_COMMAND.search(" ".join(kinds.command(pid))):
            return stat.session == self._stats[parent].session or self._is_fork_of(pid, parent)
        return self._is_fork_of(pid, parent)

    def _is_fork_of(self, pid: int, other: int) -> bool:
        # The addresses in auxv are drawn anew at each exec, so they tell two runs of one command apart.
        return (
            self._stats[pid].forked
            and self._kinds.command(pid) == self._kinds.command(other)
            and procfs.read(f"/proc/{pid}/auxv") == procfs.read(f"/proc/{other}/auxv")
        )

    def _find_programs_under(self, parent: int) -> list[int]:
        """Its children that are programs of their own: not zombies, its workers, `sleep` or a `| tee`."""
        children = [pid for pid in self._table.children.get(parent, ()) if not self._stats[pid].ended]
        if self._stats[parent].name == "hangdoctor-run":
            return [pid for pid in children if not self._stats[pid].name.startswith("hangdoctor")]
        outputs = {procfs.link(f"/proc/{pid}/fd/{fd}") for pid in self._table.family(children) for fd in (1, 2)}
        pipes = {each for each in outputs if each.startswith("pipe:")}

        def is_filter(pid: int) -> bool:
            return procfs.link(f"/proc/{pid}/fd/0") in pipes and not self._kinds.is_python(pid)

        return [
            pid for pid in children if not (self._stats[pid].name == "sleep" or is_filter(pid) or self._is_worker(pid))
        ]

    def _is_wrapper(self, pid: int) -> bool:
        """A script, `timeout` or the like, around a single program."""
        kinds = self._kinds
        if kinds.is_service(pid) or kinds.is_interactive(pid) or kinds.is_known_launcher(pid):
            return False
        return (self._stats[pid].name == "hangdoctor-run" or not kinds.is_python(pid)) and len(
            self._programs_under(pid)
        ) == 1

    def _outermost(self, pid: int) -> int:
        while (parent := self._parent(pid)) and self._is_wrapper(parent) and self._programs_under(parent) == [pid]:
            pid = parent
        return pid

    def _innermost(self, pid: int) -> int:
        while self._is_wrapper(pid):
            (pid,) = self._programs_under(pid)
        return pid

    def _owner(self, pid: int) -> Iterator[int]:
        """The program whose worker or helper it is, or the well-known launcher that started it."""
        kinds, parent = self._kinds, self._parent(pid)
        if parent is None:
            return
        if self._is_worker(pid):
            yield parent
        elif (above := self._parent(self._outermost(pid))) is None:
            return
        elif kinds.is_known_launcher(above):
            # As a container's first process it also adopts the orphans of others.
            if above != 1 or kinds.rank(pid) != kinds.rank(above):
                yield above
        elif (
            self._is_connected_rank(above) and kinds.rank(above) == kinds.rank(pid) and not kinds.is_interactive(above)
        ):
            yield above

    def _is_connected_rank(self, pid: int) -> bool:
        return (
            not self._kinds.is_service(pid)
            and bool(self._kinds.job_identity(pid))
            and self._kinds.is_connected_to_store(pid)
        )

    def _orphaned_together(self, pid: int) -> Iterator[int]:
        """Workers that were orphaned together."""
        stat = self._stats[pid]
        if stat.forked and stat.resident_bytes and not (self._kinds.is_shell(pid) or self._kinds.is_service(pid)):
            for other in self._table.children[stat.parent]:
                if self._stats[other].session == stat.session and self._is_fork_of(other, pid):
                    yield other

    def _sibling_ranks(self, pid: int) -> list[int]:
        """The ranks that one script or one Slurm step started with it, each under a number of its own."""
        kinds, outer, own = self._kinds, self._outermost(pid), self._innermost(pid)
        parent = self._parent(outer)
        if parent is None or kinds.is_interactive(parent):
            return []
        is_step = self._stats[parent].name.startswith("slurmstepd")
        # A container's first process may be the script, but what it has adopted comes from other sessions.
        is_entry_script = parent == 1 and kinds.is_shell(1) and self._stats[outer].session == self._stats[1].session
        if (kinds.is_service(parent) and not (is_step or is_entry_script)) or not kinds.job_identity(own):
            return []
        inner = {child: self._innermost(child) for child in self._programs_under(parent)}
        ranks = {
            child: kinds.rank(each)
            for child, each in inner.items()
            if kinds.job_identity(each) == kinds.job_identity(own)
            and not kinds.is_shell(each)
            and (is_step or kinds.program(each) == kinds.program(own))
        }
        # A number that comes twice was inherited, or these are several jobs.
        return list(ranks) if outer in ranks and len(set(ranks.values())) == len(ranks) > 1 else []

    def _connected_ranks(self, inside: set[int]) -> Iterator[int]:
        """Ranks of other numbers, whoever started them, that are connected to the job's ranks or to their store."""
        kinds = self._kinds

        def ranks() -> Iterator[int]:
            """Each costs a read of its memory, so they are listed only once another rank has been seen."""
            return (pid for pid in inside if kinds.connections(pid) and kinds.job_identity(pid))

        users = {procfs.owner(pid) for pid in inside}
        for other, stat in self._stats.items() if any(ranks()) else ():
            if other in inside or not stat.resident_bytes or procfs.owner(other) not in users:
                continue
            if kinds.is_shell(other) or kinds.is_service(other):
                continue
            ours = list(ranks()) if kinds.connections(other) and kinds.job_identity(other) else []
            if procfs.owner(other) not in map(procfs.owner, ours) or kinds.rank(other) in map(kinds.rank, ours):
                continue
            if any(
                kinds.job_identity(pid) == kinds.job_identity(other) and self._are_connected(pid, other) for pid in ours
            ):
                yield other

    def _are_connected(self, pid: int, other: int) -> bool:
        kinds = self._kinds
        if procfs.link(f"/proc/{pid}/ns/net") != procfs.link(f"/proc/{other}/ns/net"):
            return False
        directly = any(each.peer_inode in kinds.connections(other) for each in kinds.connections(pid).values())
        return directly or (kinds.is_connected_to_store(pid) and kinds.is_connected_to_store(other))

    def _is_launcher(self, pid: int, inside: set[int], was_launcher: bool) -> bool:
        """Whether an unknown program is the launcher: it gave its children ranks, and runs nothing else."""
        kinds = self._kinds
        if kinds.is_service(pid) or kinds.is_interactive(pid):
            return False
        # Whoever started a watchdog waits for its exit status.
        if any(self._stats[child].name.startswith("hangdoctor") for child in self._table.children[pid]):
            return False
        runs = [self._innermost(child) for child in self._programs_under(pid)]
        if not runs or not inside.issuperset(runs):
            return False
        ranks = {kinds.rank(each) for each in runs if kinds.job_identity(each)}
        # Lightning's rank 0 starts the others by running its own script again.
        starts_itself = kinds.program(pid) == kinds.program(runs[0]) and bool(ranks - {kinds.rank(pid)})
        return was_launcher or len(ranks) > 1 or starts_itself
