"""Prints a verdict in the form that was asked for."""

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hangdoctor.errors import UsageError
from hangdoctor.report.render import screen, shared_lines, stacks, terminal

if TYPE_CHECKING:
    from hangdoctor.api.diagnosis import Diagnosis


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        print("hangdoctor:", "\n".join(map(shared_lines.visible, text.split("\n"))), file=sys.stderr, flush=True)


def show(lines: Iterable[screen.Line]) -> None:
    try:
        terminal.show(lines, sys.stdout)
    except OSError as error:
        # The exit code still tells the state. Python would try to flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            warn(f"Cannot print the report: {error.strerror}.")


def show_text(text: str) -> None:
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    show([[(text.rstrip("\n"), "")]])


@dataclass(frozen=True)
class Form:
    json: bool = False
    markdown: bool = False
    all: bool = False
    explain: bool = False
    full: bool = False

    def __post_init__(self) -> None:
        if self.json and self.markdown:
            raise UsageError("--json and --markdown cannot be combined.", "Give one; the bundle holds both.")

    def print(self, first: "Diagnosis", *others: "Diagnosis") -> None:
        """Print a verdict. `others` are of other runs, and each gets a report of its own."""
        if others:
            warn(f"These bundles are from {len(others) + 1} different runs, so each run gets its own report.")
        if self.json:
            for diagnosis in (first, *others):
                self._print_beside(diagnosis)
            show_text(shared_lines.runs_as_json(first.verdict, [other.verdict for other in others]))
            return
        self._print_report(first)
        for other in others:
            show([[]])
            self._print_report(other)

    def _extra_lines(self, diagnosis: "Diagnosis") -> list[screen.Line]:
        lines = list(stacks.stack_lines(diagnosis.stack_groups)) if self.all else []
        if self.explain:
            lines += [[(shared_lines.visible(line), "")] for line in diagnosis.explanation]
        return lines

    def _print_beside(self, diagnosis: "Diagnosis") -> None:
        """Print what --all and --explain add, where standard output is taken."""
        with contextlib.suppress(OSError):
            terminal.show(self._extra_lines(diagnosis), sys.stderr)

    def _print_report(self, diagnosis: "Diagnosis") -> None:
        from hangdoctor.report.render import markdown

        capture, verdict = diagnosis.capture, diagnosis.verdict
        if self.markdown:
            self._print_beside(diagnosis)
            show_text(markdown.markdown(verdict, capture, diagnosis.stack_groups, self.full))
        else:
            report = screen.report(verdict, capture, terminal.width(sys.stdout))
            extra = self._extra_lines(diagnosis)
            show([*report, [], *extra] if extra else report)
