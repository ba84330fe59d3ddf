"""Takes the secrets out of a capture. A secret that is found in one place is taken out of every other."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot
from hangdoctor.redact.blocks import in_log
from hangdoctor.redact.known import Known, in_variable, parts_of, secret_values
from hangdoctor.redact.lines import in_command, in_line
from hangdoctor.redact.shapes import Suspicion, is_secret
from hangdoctor.redact.spans import REMOVED, Span, cut
from hangdoctor.redact.texts import distinct_frames, distinct_texts, rewritten


class _Scrubber:
    def __init__(self, removed: Counter[str], code: Collection[str] = (), functions: Collection[str] = ()) -> None:
        self._removed, self._code, self._functions = removed, code, functions
        self.values: dict[str, None] = {}
        # Thousands of ranks have one command line, and most of their variables, in common.
        self.command, self.variable = functools.cache(self._command), functools.cache(self._variable)

    def _cut(self, text: str, spans: list[Span]) -> str:
        if not spans:
            return text
        parts = (part for span in spans for part in sorted(parts_of(text, span)))
        # After a name, a plain word may be prose that was misread. Such a word is not looked for elsewhere.
        self.values.update((part, None) for part in parts if is_secret(part, Suspicion.MIXED))
        return cut(text, spans, self._removed)

    def text(self, text: str) -> str:
        if text in self._functions:
            return text
        if "\n" in text:
            return "\n".join(self.lines(tuple(text.split("\n"))))
        return self._cut(text, in_line(text, text in self._code))

    def lines(self, lines: tuple[str, ...]) -> tuple[str, ...]:
        secrets = in_log(lines)
        return tuple(self._cut(line, secrets.get(at, [])) for at, line in enumerate(lines)) if secrets else lines

    def _command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        words = tuple(self.text(word) if "\n" in word else word for word in words)
        by_word = in_command(words)
        for word, spans in zip(words, by_word, strict=True):
            if spans and " " not in word[: min(spans).start]:
                self.values |= dict.fromkeys(sorted(parts_of(word, min(spans))))
        return tuple(map(self._cut, words, by_word))

    def _variable(self, name: str, value: str) -> str:
        return self._cut(value, in_variable(name, value))


def _bare(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot without the texts that are read together with their neighbours."""
    processes = tuple(replace(process, command=(), environment=None) for process in snapshot.processes)
    return replace(snapshot, processes=processes, logs=tuple(replace(log, lines=()) for log in snapshot.logs))


def _filled(bare: Snapshot, whole: Snapshot, scrubber: _Scrubber) -> Snapshot:
    """Return the bare snapshot with the commands, variables and logs of the whole one, less their secrets."""
    processes = []
    for new, old in zip(bare.processes, whole.processes, strict=True):
        command, variables = scrubber.command(old.command), old.environment
        variables = variables and {name: scrubber.variable(name, value) for name, value in variables.items()}
        processes.append(replace(new, command=command, environment=variables))
    logs = tuple(replace(new, lines=scrubber.lines(old.lines)) for new, old in zip(bare.logs, whole.logs, strict=True))
    return replace(bare, processes=tuple(processes), logs=logs)


def without_secrets(capture: Capture, removed: Counter[str]) -> Capture:
    sources = [line for snapshot in capture.snapshots for line in snapshot.sources]
    code = {line.text for line in sources if line.text} | {line.guard.text for line in sources if line.guard}
    code |= {line.exit_test.text for line in sources if line.exit_test}
    code |= {text for line in sources for _, text in line.excerpt}
    scrubber = _Scrubber(removed, code, {frame.function for frame in distinct_frames(capture)})
    bare = rewritten(replace(capture, snapshots=tuple(map(_bare, capture.snapshots))), scrubber.text)
    snapshots = tuple(_filled(new, old, scrubber) for new, old in zip(bare.snapshots, capture.snapshots, strict=True))
    return without_values(replace(bare, snapshots=snapshots), scrubber.values, removed)


def without_values(capture: Capture, values: Collection[str], removed: Counter[str]) -> Capture:
    if not values:
        return capture
    # A password such as `python` stays in frames: the verdict rests on them, and the gaps would give it away.
    places = {f"{frame.file} {frame.function}" for frame in distinct_frames(capture)}
    in_frames = set(re.findall(r"[^\W_]+", " ".join(places)))
    wanted = (value for value in values if value not in in_frames or is_secret(value, Suspicion.RANDOM))
    known = Known(wanted, distinct_texts(capture))
    return rewritten(capture, lambda text: cut(text, known.spans(text), removed)) if known else capture


def snapshot_without(snapshot: Snapshot, variables: Iterable[tuple[str, str]]) -> Snapshot:
    """Return the snapshot without the secret values among the job's variables, which no capture holds."""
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
