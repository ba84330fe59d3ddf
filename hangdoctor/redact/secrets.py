"""Takes the secrets out of a capture. One that is found in one place is taken out of every other."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hangdoctor.model import CAPTURE_FORMAT, Capture, Frame, Log, Process, Snapshot
from hangdoctor.redact.blocks import in_log
from hangdoctor.redact.known import Known, in_variable, parts_of, secret_values
from hangdoctor.redact.lines import in_command, in_line
from hangdoctor.redact.shapes import Suspicion, is_secret
from hangdoctor.redact.spans import REMOVED, Span, cut
from hangdoctor.redact.texts import distinct_texts, rewritten


class _Scrubber:
    def __init__(self, removed: Counter[str], code: Collection[str] = (), functions: Collection[str] = ()) -> None:
        self._removed, self._code, self._functions = removed, code, functions
        self.values: dict[str, None] = {}
        # Thousands of ranks have one command line, and most of their variables, in common.
        self.command, self._variable = functools.cache(self._command), functools.cache(self._one_variable)

    def _cut(self, text: str, spans: list[Span]) -> str:
        if not spans:
            return text
        parts = (part for span in spans for part in sorted(parts_of(text, span)))
        # After a name, a plain word may be prose that was misread. It is not looked for elsewhere.
        self.values.update((part, None) for part in parts if is_secret(part, Suspicion.MIXED))
        return cut(text, spans, self._removed)

    def text(self, text: str) -> str:
        if text in self._functions:
            return text
        if "\n" in text:
            return "\n".join(self._lines(tuple(text.split("\n"))))
        return self._cut(text, in_line(text, text in self._code))

    def _lines(self, lines: tuple[str, ...]) -> tuple[str, ...]:
        found = in_log(lines)
        return tuple(self._cut(line, found.get(at, [])) for at, line in enumerate(lines)) if found else lines

    def log(self, log: Log) -> tuple[str, ...]:
        return self._lines(log.lines)

    def _command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        words = tuple(self.text(word) if "\n" in word else word for word in words)
        found = in_command(words)
        for word, spans in zip(words, found, strict=True):
            if spans and " " not in word[: min(spans).start]:
                self.values |= dict.fromkeys(sorted(parts_of(word, min(spans))))
        return tuple(map(self._cut, words, found))

    def _one_variable(self, name: str, value: str) -> str:
        return self._cut(value, in_variable(name, value))

    def environment(self, process: Process) -> dict[str, str] | None:
        return process.environment and {name: self._variable(name, each) for name, each in process.environment.items()}


def _bare(snapshot: Snapshot) -> Snapshot:
    """Without the texts that are read together with their neighbours."""
    processes = tuple(replace(each, command=(), environment=None) for each in snapshot.processes)
    return replace(snapshot, processes=processes, logs=tuple(replace(each, lines=()) for each in snapshot.logs))


def _filled(bare: Snapshot, whole: Snapshot, scrubber: _Scrubber) -> Snapshot:
    processes = tuple(
        replace(new, command=scrubber.command(old.command), environment=scrubber.environment(old))
        for new, old in zip(bare.processes, whole.processes, strict=True)
    )
    logs = tuple(replace(new, lines=scrubber.log(old)) for new, old in zip(bare.logs, whole.logs, strict=True))
    return replace(bare, processes=processes, logs=logs)


def _frames(capture: Capture) -> set[Frame]:
    return {frame for each in capture.snapshots for stack in each.stacks for frame in stack}


def without_secrets(capture: Capture, removed: Counter[str]) -> Capture:
    sources = [line for each in capture.snapshots for line in each.sources]
    code = {line.text for line in sources if line.text} | {line.guard.text for line in sources if line.guard}
    code |= {text for line in sources for _, text in line.excerpt}
    scrubber = _Scrubber(removed, code, {each.function for each in _frames(capture)})
    bare = rewritten(replace(capture, snapshots=tuple(map(_bare, capture.snapshots))), scrubber.text)
    snapshots = tuple(_filled(new, old, scrubber) for new, old in zip(bare.snapshots, capture.snapshots, strict=True))
    return without_values(replace(bare, snapshots=snapshots), scrubber.values, removed)


def without_values(capture: Capture, values: Collection[str], removed: Counter[str]) -> Capture:
    if not values:
        return capture
    # A password such as `python` stays in frames: the verdict rests on them, and the gaps would give it away.
    in_frames = set(re.findall(r"[^\W_]+", " ".join({f"{each.file} {each.function}" for each in _frames(capture)})))
    wanted = (each for each in values if each not in in_frames or is_secret(each, Suspicion.RANDOM))
    known = Known(wanted, distinct_texts(capture))
    return rewritten(capture, lambda text: cut(text, known.spans(text), removed)) if known else capture


def snapshot_without(snapshot: Snapshot, variables: Iterable[tuple[str, str]]) -> Snapshot:
    """Without the values of the secret ones among the job's variables, which no capture holds."""
    removed, values = Counter(snapshot.removed), sorted(secret_values(variables))
    (snapshot,) = without_values(Capture(CAPTURE_FORMAT, (snapshot,)), values, removed).snapshots
    return replace(snapshot, removed=dict(removed))


def scrubbed_command(words: Iterable[str]) -> tuple[str, ...]:
    return _Scrubber(Counter()).command(tuple(words))


def without_texts(capture: Capture, secrets: tuple[str, ...], removed: Counter[str]) -> Capture:
    def without(text: str) -> str:
        text, count = re.subn("|".join(map(re.escape, secrets)), REMOVED, text)
        removed["webhooks"] += count
        return text

    return rewritten(capture, without) if secrets else capture
