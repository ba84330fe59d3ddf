"""Which of a job's processes are well-known launchers."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.system.child_main import Operation


class Launcher(NamedTuple):
    pid: int
    is_python: bool


def find_launchers(pids: list[int]) -> Iterator[Launcher | Operation]:
    yield Operation("looking for the job's launchers")
    kinds = ProcessKinds()
    for pid in pids:
        if pid in kinds.stats and kinds.is_known_launcher(pid):
            yield Launcher(pid, kinds.is_python(pid))
