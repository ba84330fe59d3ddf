"""Matches the `role` rows against a thread's frames and name, and a process's command."""

import functools
from collections.abc import Iterable

from hangdoctor.analysis.job import Host, ThreadNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.names import THREAD_START
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rows import Role, RoleRow, native_text
from hangdoctor.model import Frame, Stack

Roles = frozenset[Role]


def _has_users_code(stack: Iterable[Frame]) -> bool:
    return any(owner(frame.file or "") == "user" for frame in stack)


class RoleMatcher:
    """Caches its answers, since thousands of ranks share a few stacks. A stack is given by its number on its host."""

    def __init__(self, rows: tuple[RoleRow, ...]) -> None:
        self._rows = rows
        self.of_frame = functools.cache(self._of_frame)
        self.of_text = functools.cache(self._of_text)
        self.own_stack = functools.cache(self._own_stack)
        self.of_python_stack = functools.cache(self._of_python_stack)
        self.of_native_stack = functools.cache(self._of_native_stack)
        self.of_native_start = functools.cache(self._of_native_start)

    def _of_frame(self, frame: Frame) -> Roles:
        return frozenset(row.role for row in self._rows if row.matches(frame))

    def _of_text(self, key: str, subject: str) -> Roles:
        """Return the roles of the rows whose pattern under that key, such as `thread`, is in the subject."""
        return frozenset(row.role for row in self._rows if (text := getattr(row, key)) and is_found(text, subject))

    def _own_stack(self, host: Host, number: int | None) -> Stack:
        """Return a Python stack without the frames that a forked child has inherited."""
        stack = host.stack(number)
        for position, frame in enumerate(stack):
            if "child_start" in self.of_frame(frame):
                return stack[: position + 1]
        return stack

    def _of_python_stack(self, host: Host, number: int | None) -> Roles:
        stack = self.own_stack(host, number)
        roles = Roles().union(*map(self.of_frame, stack))
        # The user's own loop may pass through a monitor's code, as when it logs to one.
        if _has_users_code(frame for frame in stack if not self.of_frame(frame)):
            roles -= {"background"}
        return roles

    def _of_native_stack(self, host: Host, number: int | None) -> Roles:
        return Roles().union(*(self.of_text("native", native_text(frame)) for frame in host.stack(number)))

    def _of_native_start(self, host: Host, number: int | None) -> Roles:
        """Return the roles of the function in which a thread began. A stack that was cut short gives none."""
        texts = [native_text(frame) for frame in reversed(host.stack(number))]
        first_own = next((depth for depth, text in enumerate(texts) if not THREAD_START.search(text)), 0)
        return self.of_text("started_in", texts[first_own]) if first_own else frozenset()

    def of_thread(self, thread: ThreadNode, waits: list[Wait]) -> Roles:
        """Return the roles that a thread has by its name, or by the native function in which it began."""
        record, proc = thread.record, thread.proc
        if not record.main and not any(wait.stack for wait in waits):
            named = self.of_text("thread", record.name or record.os_name or "")
            return named.union(*(self.of_native_start(proc.host, sample.native) for sample in record.samples))
        # A thread inherits its starter's name, so a library's name does not make the job's code a service or a monitor.
        roles = self.of_text("thread", record.name or "") - {"service", "store"}
        may_be_misnamed = "background" in roles and proc.coverage.threads
        if may_be_misnamed and any(_has_users_code(wait.stack) for wait in waits):
            roles -= {"background"}
        return roles

    def of_task(self, host: Host, number: int | None, name: str) -> Roles:
        named = Roles() if name.startswith("Task-") else self.of_text("thread", name)
        if _has_users_code(self.own_stack(host, number)):
            named -= {"background"}
        return self.of_python_stack(host, number) | named
