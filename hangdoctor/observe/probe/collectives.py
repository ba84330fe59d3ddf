"""What can be read of a rank of torch.distributed: its groups, and its records of collectives."""

import contextlib

from msgspec.structs import replace

from hangdoctor.knowledge.ranks import COMMUNICATOR_THREAD
from hangdoctor.model import Gap, ProcessSample
from hangdoctor.observe.collectives.process_groups import Group, Groups, find_tables
from hangdoctor.observe.collectives.rank_records import CPU_LIBRARY, RankRecords
from hangdoctor.observe.collectives.recorder_search import Slots
from hangdoctor.observe.cpython import interpreter, modules
from hangdoctor.observe.cpython.objects import Layout, Objects
from hangdoctor.observe.memory.reader import Memory, Unreadable
from hangdoctor.observe.probe.messages import COLLECTIVES, Records
from hangdoctor.observe.probe.process import ProcessProbe

_UNKNOWN_GROUPS = "hangdoctor does not recognise the layout of torch's process groups"
_ATTEMPTS = 3
# libcuda names its threads "cuda-EvtHandlr" and "cuda" with a number.
_DRIVER_THREAD = "cuda"
# gloo's threads have no names in torch 2.9.
_GLOO_WORKER = "c10d::ProcessGroupGloo::runLoop"
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_TRUE = ("1", "y", "yes", "t", "true")


class CollectivesProbe:
    def __init__(self, probe: ProcessProbe) -> None:
        self._probe = probe
        self._runtime: interpreter.Runtime | None = None
        self._groups: Groups | None = None
        self._records = RankRecords(probe.pid)

    def _thread_names(self) -> list[str]:
        """Return the names of all threads but the main one, which a fork names after the thread that forked."""
        return [thread.os_name for tid, thread in self._probe.threads.items() if tid != self._probe.pid]

    def _communicates(self) -> bool:
        if any(map(COMMUNICATOR_THREAD.search, self._thread_names())):
            return True
        frames = (frame for thread in self._probe.threads.values() for frame in thread.native or ())
        return any(frame.function.startswith(_GLOO_WORKER) for frame in frames)

    def may_be_rank(self) -> bool:
        """Return whether to look for groups. A forked child has a copy of its parent's, but none of their threads."""
        probe = self._probe
        if probe.process.forked:
            uses_cuda = any(name.startswith(_DRIVER_THREAD) for name in self._thread_names())
            if not (uses_cuda or self._communicates()):
                return False
        return probe.runtime is not None and bool(probe.maps.containing(CPU_LIBRARY))

    def read(self, sample: ProcessSample, slots: Slots) -> tuple[ProcessSample, Records]:
        probe = self._probe
        assert probe.runtime
        if probe.runtime is not self._runtime:  # the process has run a new program
            self._runtime, self._groups, self._records = probe.runtime, None, RankRecords(probe.pid)
        try:
            layout = interpreter.layout_for(probe.runtime, probe.maps)
            groups = self._read_groups(probe.runtime, layout)
        except interpreter.Unsupported as reason:
            return sample, Records(None, self._gaps([str(reason)] if self._communicates() else []), {})
        if groups is None:
            return sample, Records(None, self._gaps([_UNKNOWN_GROUPS]), {})
        if not groups or self._are_inherited(groups):
            return sample, Records(None, [], {})
        self._records.slots = slots | self._records.slots
        variables = probe.process.environment or {}
        blocking_wait = any(variables.get(name, "").lower() in _TRUE for name in _BLOCKING_WAIT)
        read = self._records.read(lambda: Objects(Memory(probe.task), layout), probe.maps, groups, blocking_wait)
        sample = replace(sample, completed_collectives=read.completed)
        return sample, Records(read.record, self._gaps(read.doubts), self._records.slots)

    def _are_inherited(self, groups: list[Group]) -> bool:
        # nccl2 has no named thread. But CUDA does not survive a fork, so a child that uses it has its own groups.
        on_gpu = any(backend.kind.startswith("nccl") for group in groups for backend in group.native.backends)
        return bool(self._probe.process.forked) and not (on_gpu or self._communicates())

    def _read_groups(self, runtime: interpreter.Runtime, layout: Layout) -> list[Group] | None:
        """Return the process groups, or None if the process seems to have groups that cannot be read."""
        for _ in range(_ATTEMPTS):
            objects = Objects(Memory(self._probe.task), layout)
            with contextlib.suppress(Unreadable):
                if self._groups is None and (table := modules.sys_modules(objects, runtime)):
                    if (tables := find_tables(objects, table)) is None:
                        return []
                    self._groups = Groups(tables)
                if self._groups:
                    return self._groups.read(objects)
        return None if self._groups or self._communicates() else []

    def _gaps(self, doubts: list[str]) -> list[Gap]:
        # Garbage cannot be told from a layout that is not known, and neither casts doubt on the stacks.
        return [Gap("unsupported", COLLECTIVES, why, pid=self._probe.pid) for why in doubts]
