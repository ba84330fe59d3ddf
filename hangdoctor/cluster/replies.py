"""Sorts the launchers' lines into a reply for each host, and says when to stop listening."""

import time
from collections.abc import Callable, Iterable

from hangdoctor.cluster.protocol import Reply


class Replies:
    """Gives up on the hosts that are far slower than the rest, so that a host that hangs holds up no other."""

    def __init__(self, hosts: Iterable[str], patience_s: float) -> None:
        self.by_host = {host: Reply() for host in hosts}
        self._waiting = set(self.by_host)
        self._patience_s, self._began, self._until = patience_s, time.monotonic(), float("inf")

    @property
    def done(self) -> bool:
        return not self._waiting

    @property
    def given_up(self) -> bool:
        return time.monotonic() > self._until

    def line(self, source: str, text: str) -> None:
        if source in self._waiting:
            self.by_host[source].feed(text)
            self._note(source)

    def ended(self, source: str, status: int) -> None:
        if source in self._waiting:
            self.by_host[source].status = status
            self._note(source)

    def _note(self, host: str) -> None:
        if self.by_host[host].done:
            self._waiting.remove(host)
            now = time.monotonic()
            self._until = now + max(self._patience_s, now - self._began)


class RepliesOfOneWindow(Replies):
    """Gives up only when a host has to be asked in another way, so that all can then begin again together."""

    def __init__(
        self,
        hosts: Iterable[str],
        on_progress: Callable[[int], None],
        needs_another_route: Callable[[str, Reply], bool],
        patience_s: float,
        latest: float,
    ) -> None:
        """Wait `patience_s` for the next host's first word. After `latest`, a second try would not fit."""
        super().__init__(hosts, patience_s)
        self._on_progress, self._needs_another_route, self._latest = on_progress, needs_another_route, latest
        self._silent, self._heard_at = set(self.by_host), self._began
        self.lacking: dict[str, float] = {}
        """The hosts that need another route, and how long each took to show it."""
        self.was_given_up = False

    @property
    def given_up(self) -> bool:
        now = time.monotonic()
        if self.lacking and not self.done and now < self._latest:
            self.was_given_up |= not self._silent or now > min(self._heard_at + self._patience_s, self._latest - 0.5)
        return self.was_given_up

    def _note(self, host: str) -> None:
        super()._note(host)
        reply = self.by_host[host]
        if reply.done:
            self._on_progress(len(self._waiting))
        if host in self._silent and (reply.hello or reply.done):
            self._silent.remove(host)
            self._heard_at = time.monotonic()
            if self._needs_another_route(host, reply):
                self.lacking[host] = self._heard_at - self._began
