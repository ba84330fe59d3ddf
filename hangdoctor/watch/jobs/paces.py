"""The pace of each of a job's counters. Only the training step's counts, and not that of an evaluation's loop."""

from hangdoctor.analysis.watchdog.work import step_order
from hangdoctor.model import StepSource
from hangdoctor.watch.policy.pace import Event, Pace

_MOST_COUNTERS = 12


class Paces:
    """A source of None stands for declared progress, which an evaluation may declare too. So it comes last."""

    def __init__(self) -> None:
        self._paces: dict[StepSource | None, Pace] = {}
        self._declared_steps = 0

    @property
    def main(self) -> Pace | None:
        """The pace of the counter with the best name; of several such, the one that has run for longest."""

        def order(source: StepSource | None) -> tuple[float, float]:
            return step_order(source) if source else float("inf"), -self._paces[source].seen_s

        return self._paces[min(self._paces, key=order)] if self._paces else None

    def _add(self, source: StepSource | None, value: int, now: float) -> Event | None:
        if source not in self._paces:
            if len(self._paces) == _MOST_COUNTERS:
                del self._paces[min(self._paces, key=lambda known: self._paces[known].seen_s)]
            self._paces[source] = Pace()
        event = self._paces[source].add(now, value)
        return event if event and self._paces[source] is self.main else None

    def add_step(self, source: StepSource, value: int | None, now: float) -> Event | None:
        """Note a new value. The number of collectives or requests in a second says too little of the job's speed."""
        return self._add(source, value, now) if source.kind == "counter" and value is not None else None

    def add_declared(self, steps: int, now: float) -> Event | None:
        self._declared_steps += steps
        return self._add(None, self._declared_steps, now)

    def hold(self) -> None:
        for pace in self._paces.values():
            pace.hold()
