"""Finds the processes of one job. `--kill` ends them, so a variable that may be inherited is not evidence enough."""

import functools
from collections.abc import Collection, Iterable, Iterator

from hangdoctor.knowledge.libraries import AnyOf
from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.system import procfs

_WORKER_TITLE = AnyOf(lambda library: library.processes.worker_titles)
_WORKER_COMMAND = AnyOf(lambda library: library.processes.worker_commands)


class Relations(ProcessKinds):
    def __init__(self) -> None:
        super().__init__()
        self._programs_under = functools.cache(self._find_programs_under)

    def with_owners(self, pids: Iterable[int]) -> list[int]:
        """Return `pids` and the parents that they work for. This reads few processes, so it is unlikely to block."""
        pids_and_owners = list(pids)
        for pid in pids_and_owners:
            pids_and_owners += [owner for owner in self._owner(pid) if owner not in pids_and_owners]
        return pids_and_owners

    def job(self, pids: Iterable[int], earlier: Collection[int] = ()) -> list[int]:
        """Return the roots of the job that `pids` belong to. `earlier` are its launchers as found before."""
        job, asked = dict.fromkeys(pids), set[int]()
        while new_pids := [pid for pid in job if pid not in asked]:
            asked.update(new_pids)
            for pid in new_pids:
                job |= dict.fromkeys([*self._owner(pid), *self._orphaned_together(pid), *self._sibling_ranks(pid)])
            inside = set(self.table.family(job))
            job |= dict.fromkeys(self._connected_ranks(inside))
            for parent in {self.stats[child].parent for pid in job for child in (pid, self._outermost(pid))}:
                if parent in self.stats and self._is_launcher(parent, inside, parent in earlier):
                    job[parent] = None
        return list(job)

    def informative_parents(self, pids: Iterable[int]) -> Iterator[int]:
        """Yield the parents that may hold a dead process's or missing rank's exit status. They are never killed."""
        for pid in pids:
            stat, parent = self.stats[pid], self._parent(pid)
            if parent is None or self._is_shell_or_service(parent):
                continue
            has_own_rank = self.job_identity(pid) and self.rank(pid) != self.rank(parent)
            is_last_rank = has_own_rank and self._programs_under(parent) == [pid]
            if is_last_rank or (stat.ended and stat.session == self.stats[parent].session):
                yield parent

    def _is_shell_or_service(self, pid: int) -> bool:
        return self.is_shell(pid) or self.is_service(pid)

    def _parent(self, pid: int) -> int | None:
        return parent if (parent := self.stats[pid].parent) in self.stats else None

    def _is_worker(self, pid: int) -> bool:
        """Return whether the process is a worker of its parent's program: a fork, or a known spawned worker."""
        stat, parent = self.stats[pid], self._parent(pid)
        if parent is None or self._is_shell_or_service(parent):
            return False
        if _WORKER_TITLE.match(stat.name) or _WORKER_COMMAND.search(" ".join(self.command(pid))):
            return stat.session == self.stats[parent].session or self._is_fork_of(pid, parent)
        return self._is_fork_of(pid, parent)

    def _is_fork_of(self, pid: int, original: int) -> bool:
        # The addresses in auxv are drawn anew at each exec, so they tell two runs of one command apart.
        return (
            self.stats[pid].forked
            and self.command(pid) == self.command(original)
            and procfs.read(f"/proc/{pid}/auxv") == procfs.read(f"/proc/{original}/auxv")
        )

    def _find_programs_under(self, parent: int) -> list[int]:
        """Return the children that are programs of their own: not zombies, workers, `sleep` or a `| tee`."""
        children = [pid for pid in self.table.children.get(parent, ()) if not self.stats[pid].ended]
        if self.stats[parent].name == "hangdoctor-run":
            return [pid for pid in children if not self.stats[pid].name.startswith("hangdoctor")]
        outputs = {procfs.link(f"/proc/{pid}/fd/{fd}") for pid in self.table.family(children) for fd in (1, 2)}
        pipes = {output for output in outputs if output.startswith("pipe:")}

        def is_filter(pid: int) -> bool:
            return procfs.link(f"/proc/{pid}/fd/0") in pipes and not self.is_python(pid)

        programs = [pid for pid in children if self.stats[pid].name != "sleep"]
        return [pid for pid in programs if not is_filter(pid) and not self._is_worker(pid)]

    def _is_wrapper(self, pid: int) -> bool:
        """Return whether the process is a script, `timeout` or the like, around a single program."""
        if self.is_service(pid) or self.is_interactive(pid) or self.is_known_launcher(pid):
            return False
        may_wrap = self.stats[pid].name == "hangdoctor-run" or not self.is_python(pid)
        return may_wrap and len(self._programs_under(pid)) == 1

    def _outermost(self, pid: int) -> int:
        while (parent := self._parent(pid)) and self._is_wrapper(parent) and self._programs_under(parent) == [pid]:
            pid = parent
        return pid

    def _innermost(self, pid: int) -> int:
        while self._is_wrapper(pid):
            (pid,) = self._programs_under(pid)
        return pid

    def _owner(self, pid: int) -> Iterator[int]:
        """Yield the program that has this process as a worker or helper, or the known launcher that started it."""
        if self._is_worker(pid):
            yield self.stats[pid].parent
        elif (starter := self._parent(self._outermost(pid))) is None:
            return
        elif self.is_known_launcher(starter):
            # As a container's first process, a launcher also adopts the orphans of others.
            if starter != 1 or self.rank(pid) != self.rank(starter):
                yield starter
        elif self._is_helper_of_rank(pid, starter):
            yield starter

    def _is_helper_of_rank(self, pid: int, rank: int) -> bool:
        """Return whether `rank` is connected to its store, and `pid` has merely inherited its number."""
        is_connected = not self.is_service(rank) and self.job_identity(rank) and self.is_connected_to_store(rank)
        return bool(is_connected) and self.rank(rank) == self.rank(pid) and not self.is_interactive(rank)

    def _orphaned_together(self, pid: int) -> Iterator[int]:
        """Yield the forks of the same program that share this process's parent and session."""
        stat = self.stats[pid]
        if stat.forked and stat.resident_bytes and not self._is_shell_or_service(pid):
            for sibling in self.table.children[stat.parent]:
                if self.stats[sibling].session == stat.session and self._is_fork_of(sibling, pid):
                    yield sibling

    def _sibling_ranks(self, pid: int) -> list[int]:
        """Return the ranks that one script or one Slurm step started with this process, each with its own number."""
        outer, own = self._outermost(pid), self._innermost(pid)
        parent = self._parent(outer)
        if parent is None or self.is_interactive(parent):
            return []
        is_step = self.stats[parent].name.startswith("slurmstepd")
        # A container's first process may be the script, but what it has adopted comes from other sessions.
        is_entry_script = parent == 1 and self.is_shell(1) and self.stats[outer].session == self.stats[1].session
        may_start_ranks = is_step or is_entry_script or not self.is_service(parent)
        if not may_start_ranks or not self.job_identity(own):
            return []
        ranks = {}
        for child in self._programs_under(parent):
            inner = self._innermost(child)
            is_of_same_job = self.job_identity(inner) == self.job_identity(own) and not self.is_shell(inner)
            if is_of_same_job and (is_step or self.program(inner) == self.program(own)):
                ranks[child] = self.rank(inner)
        # A number that comes twice was inherited, or the ranks are of several jobs.
        return list(ranks) if outer in ranks and len(set(ranks.values())) == len(ranks) > 1 else []

    def _connected_ranks(self, inside: set[int]) -> Iterator[int]:
        """Yield the ranks of other numbers, whoever started them, that are connected to the job's ranks or store."""
        users = {procfs.owner(pid) for pid in inside}
        if not any(map(self._is_rank_with_connections, inside)):
            return
        for outsider, stat in self.stats.items():
            if outsider in inside or not stat.resident_bytes or procfs.owner(outsider) not in users:
                continue
            if self._is_shell_or_service(outsider) or not self._is_rank_with_connections(outsider):
                continue
            # Each of our ranks costs a read of its memory, so they are listed only once another rank has been seen.
            ours = list(filter(self._is_rank_with_connections, inside))
            has_same_user = procfs.owner(outsider) in map(procfs.owner, ours)
            has_new_number = self.rank(outsider) not in map(self.rank, ours)
            if has_same_user and has_new_number and any(self._are_peers(pid, outsider) for pid in ours):
                yield outsider

    def _is_rank_with_connections(self, pid: int) -> bool:
        return bool(self.connections(pid) and self.job_identity(pid))

    def _are_peers(self, pid: int, peer: int) -> bool:
        """Return whether two ranks have the same job variables, and are connected to each other or both to a store."""
        if self.job_identity(pid) != self.job_identity(peer):
            return False
        if procfs.link(f"/proc/{pid}/ns/net") != procfs.link(f"/proc/{peer}/ns/net"):
            return False
        directly = any(socket.peer_inode in self.connections(peer) for socket in self.connections(pid).values())
        return directly or (self.is_connected_to_store(pid) and self.is_connected_to_store(peer))

    def _is_launcher(self, pid: int, inside: set[int], was_launcher: bool) -> bool:
        """Return whether an unknown program is the launcher: it gave its children ranks, and runs nothing else."""
        if self.is_service(pid) or self.is_interactive(pid):
            return False
        # Whoever started a watchdog waits for its exit status.
        if any(self.stats[child].name.startswith("hangdoctor") for child in self.table.children[pid]):
            return False
        programs = [self._innermost(child) for child in self._programs_under(pid)]
        if not programs or not inside.issuperset(programs):
            return False
        ranks = {self.rank(program) for program in programs if self.job_identity(program)}
        # Lightning's rank 0 starts the others by running its own script again.
        starts_itself = self.program(pid) == self.program(programs[0]) and bool(ranks - {self.rank(pid)})
        return was_launcher or len(ranks) > 1 or starts_itself
