"""What can be read of a process that has loaded NCCL: its release, and its communicators."""

import bisect
import itertools

from msgspec.structs import replace

from hangdoctor.model import Gap, ProcessSample
from hangdoctor.observe.collectives.nccl.layout import Libraries, release_numbers
from hangdoctor.observe.collectives.nccl.library import loaded_libraries
from hangdoctor.observe.collectives.nccl.reader import LibraryReader, Places
from hangdoctor.observe.collectives.nccl.reading import Reading
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.memory.reader import Mapping, Memory
from hangdoctor.observe.probe.messages import COMMUNICATORS, NcclRecords
from hangdoctor.observe.probe.process import ProcessProbe

_MOST_STACKS = 12
_STACK_BYTES, _MAIN_STACK_BYTES = 64 << 10, 256 << 10
# libcuda names its threads "cuda-EvtHandlr" and "cuda" with a number.
_DRIVER_THREAD = "cuda"


def _is_in_nccl(thread: ThreadReading) -> bool:
    return any((frame.library or "").startswith("libnccl") for frame in thread.native or ())


def _holds_any(stack: Mapping, sorted_pointers: list[int]) -> bool:
    return bisect.bisect_left(sorted_pointers, stack.start) < bisect.bisect_left(sorted_pointers, stack.end)


def _inner_part(stack: Mapping, sp: int) -> Mapping:
    return stack._replace(start=sp & ~7, end=min(stack.end, (sp & ~7) + _STACK_BYTES))


def _outer_part(stack: Mapping) -> Mapping:
    size = _MAIN_STACK_BYTES if stack.path == "[stack]" else _STACK_BYTES
    return stack._replace(start=max(stack.start, stack.end - size))


class CommunicatorsProbe:
    def __init__(self, probe: ProcessProbe) -> None:
        self._probe = probe
        self._readers: dict[Mapping, LibraryReader] = {}

    def has_nccl(self) -> bool:
        """Return whether there is anything to read. A forked child has copies of its parent's, and no use of CUDA."""
        probe = self._probe
        return bool(loaded_libraries(probe.maps)) and (not probe.process.forked or self._uses_cuda())

    def _uses_cuda(self) -> bool:
        probe = self._probe
        others = (thread for tid, thread in probe.threads.items() if tid != probe.pid)
        return any(thread.os_name.startswith(_DRIVER_THREAD) or _is_in_nccl(thread) for thread in others)

    def read(self, sample: ProcessSample, learnt: Libraries) -> tuple[ProcessSample, NcclRecords]:
        probe, memory = self._probe, Memory(self._probe.task)
        has_ras = (probe.process.environment or {}).get("NCCL_RAS_ENABLE") != "0"
        mappings = loaded_libraries(probe.maps)
        # A stack does not show which of several libraries a communicator is from.
        places = Places(self._stacks_of_makers if len(mappings) == 1 else list, has_ras, self._uses_cuda())
        readings: list[Reading] = []
        libraries: Libraries = {}
        gaps: list[Gap] = []
        for mapping in mappings:
            file = mapping.device, mapping.inode
            if mapping not in self._readers:
                self._readers[mapping] = LibraryReader(memory, probe.maps, mapping, learnt.get(file))
            reader = self._readers[mapping]
            reader.learn(learnt.get(file))
            readings += reader.read(memory, probe.maps, places)
            libraries[file] = reader.library
            gaps += self._gaps(reader)
        # Of several, the oldest says what is safe.
        releases = filter(None, (library.release for library in libraries.values()))
        probe.process = replace(probe.process, nccl=min(releases, key=release_numbers, default=None))
        # Searches of the heap for two copies of one release find the same communicators.
        found = (reading.communicator for reading in readings)
        communicators = tuple({(one.name, one.rank, one.size): one for one in found}.values())
        addresses = [address for reading in readings for address in reading.addresses]
        return replace(sample, communicators=communicators or None), NcclRecords(addresses, gaps, libraries)

    def _stacks_of_makers(self) -> list[Mapping]:
        """Return parts of the stacks of the threads that may be making a communicator: those in NCCL, or running."""
        probe = self._probe
        # The newest threads first, since each communicator that has formed leaves some inside NCCL.
        threads = [probe.threads[tid] for tid in sorted(probe.threads, reverse=True)]
        pointers = sorted(thread.raw_call.sp for thread in threads if thread.raw_call)
        in_nccl = [thread.raw_call.sp for thread in threads if thread.raw_call and _is_in_nccl(thread)]
        parts = [_inner_part(stack, sp) for sp in in_nccl[:_MOST_STACKS] if (stack := probe.maps.at(sp))]
        if len(pointers) < len(threads):
            # The kernel does not show which stack is a running thread's.
            of_running = (stack for stack in probe.maps.thread_stacks() if not _holds_any(stack, pointers))
            parts += map(_outer_part, itertools.islice(of_running, _MOST_STACKS))
        return parts

    def _gaps(self, reader: LibraryReader) -> list[Gap]:
        release, layout = reader.library.release, reader.library.layout
        if reader.unread:
            why = "hangdoctor does not recognise their layout in memory"
        elif layout and not layout.releases:
            why = f"hangdoctor does not know this build of NCCL {release}, so transfers and last calls are missing"
        else:
            return []
        return [Gap("unsupported", COMMUNICATORS, why, pid=self._probe.pid)]
