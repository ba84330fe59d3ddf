"""The rule for each kind of the job's text, applied with what the whole capture and its verdict show."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from hangdoctor.formats.code_lines import lone_line
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.names import HEARTBEAT
from hangdoctor.knowledge.ranks import COMMUNICATOR_THREAD, TITLE
from hangdoctor.knowledge.rules import load_rules, pattern
from hangdoctor.knowledge.vocabulary import listed, words_in
from hangdoctor.model import (
    IN_MEMORY,
    Capture,
    Frame,
    Gap,
    GpuHolder,
    Guard,
    OpenFile,
    Process,
    Snapshot,
    Socket,
    SourceLine,
    Verdict,
)
from hangdoctor.postable.commands import Commands
from hangdoctor.postable.cutting import Matches, cut_down, known_words
from hangdoctor.postable.fields import Kind
from hangdoctor.postable.logs import LogCutter, hosts_in, measures
from hangdoctor.postable.names import Names
from hangdoctor.postable.settings import is_setting
from hangdoctor.postable.walking import Rule
from hangdoctor.report import sentences
from hangdoctor.report.names import NAME_LENGTH

_OF_THE_SYSTEM = re.compile(
    r"(?:pipe|socket):\[\d+\]|anon_inode:\[?[\w-]+\]?"
    r"|/dev/(?:null|zero|u?random|tty\w*|pts/\d+|ptmx|fuse|kfd|nvidia[\w/-]*|dri/\w+|infiniband/\w+)"
)
# RFC 1918, 4193, 6598 and 2544. Bundles of several hosts are joined by these.
_PRIVATE_ADDRESS = re.compile(
    r"(?:10|127|172\.(?:1[6-9]|2\d|3[01])|192\.168|169\.254|198\.18|100\.(?:6[4-9]|[7-9]\d|1[01]\d|12[0-7]))\.|\[(?:f[cde]|::1?\])"
)
_PROSE = re.compile(r"(?!operator |(?:non-)?virtual thunk )[^:<>()*&]*\S \S[^:<>()*&]*|\S+@\S+")
# The reason for these gaps may be what another program printed. For the others, hangdoctor gives it.
_QUOTING_GAPS = ("failed", "unreachable", "stalled")


def _code_of(capture: Capture) -> Iterator[str]:
    """Yield the names in the job's code, which a bundle has anyway."""
    for snapshot in capture.snapshots:
        yield from {f"{frame.function} {frame.file or ''}" for stack in snapshot.stacks for frame in stack}
        for line in snapshot.sources:
            yield from (*line.takes, *line.holds, *(code for number, code in line.excerpt if number == line.line))


def _awaited_files(snapshot: Snapshot) -> Iterator[OpenFile | None]:
    for process in snapshot.processes:
        yield from (file for file in process.files if file.locked)
        yield from (sample.awaited_file for sample in process.samples)
        yield from (sample.file for task in process.tasks for sample in task.samples)
        for thread in process.threads:
            yield from (file for sample in thread.samples if sample.call for file in sample.call.files)


def _file_names(capture: Capture) -> Iterator[str]:
    yield from (source.name for source in capture.inputs)
    for snapshot in capture.snapshots:
        yield from (log.name for log in snapshot.logs)
        yield from (record.source for record in snapshot.flight_records if record.source != IN_MEMORY)


def _local_hosts(capture: Capture) -> set[str]:
    files = (file for snapshot in capture.snapshots for process in snapshot.processes for file in process.files)
    return {file.socket.local.rpartition(":")[0] for file in files if file.socket and file.socket.local}


def _awaited_names(capture: Capture) -> set[str | None]:
    """Return the paths and the addresses that something waits on, or holds a lock on."""
    files = {file for snapshot in capture.snapshots for file in _awaited_files(snapshot) if file}
    sockets = [file.socket for file in files if file.socket]
    return {*(file.path for file in files), *(name for socket in sockets for name in (socket.local, socket.peer))}


class TextRules:
    def __init__(self, capture: Capture, verdict: Verdict, verdict_text: str) -> None:
        """The verdict is that of the whole capture. Of all the paths and lines, those that it rests on stay."""
        rows, snapshots = load_rules(capture.rules), capture.snapshots
        self.left_out: Counter[str] = Counter()
        self._matches = Matches()
        self._source_patterns = [pattern(row.source) for row in rows.wait if row.source]
        self._of_frames = [row.native for row in rows.wait if row.native]
        self._of_frames += [text for row in rows.role for text in (row.native, row.started_in) if text]
        of_commands = [pattern(row.command) for row in rows.role if row.command]
        of_threads = [pattern(row.thread) for row in rows.role if row.thread]
        titles = libraries.texts(lambda library: (*library.processes.python, *library.processes.worker_titles))
        of_names = [*of_threads, *of_commands, *map(pattern, titles), HEARTBEAT, COMMUNICATOR_THREAD.compiled]
        self._names = Names(_code_of(capture), [*of_names, TITLE.compiled])
        self._commands = Commands(self._names, of_commands)
        self._files = self._names.files(_file_names(capture))
        self._hosts = {host for host in (*(s.host for s in snapshots), *(gap.host for gap in verdict.gaps)) if host}
        faults = {gpu.fault for snapshot in snapshots if snapshot.driver for gpu in snapshot.driver.gpus if gpu.fault}
        self._logs = LogCutter(
            [log.lines for snapshot in snapshots for log in snapshot.logs], rows, self._hosts, faults
        )
        self._awaited, self._local_hosts = _awaited_names(capture), _local_hosts(capture)
        self._named_paths = {path for path in self._awaited if path and path in verdict_text}
        culprits = (verdict.culprit, *(hang.culprit for hang in verdict.other_hangs))
        self._blamed = {(culprit.file, culprit.line) for culprit in culprits}
        self._code = functools.cache(self._code_with_matches)
        self._is_setting = functools.cache(is_setting)

    def by_kind(self) -> dict[Kind, Rule]:
        return {
            "source": self._counted("comments and strings", self._source),
            "excerpt": self._excerpt,
            "log": lambda lines, log: self._logs.lines(lines, self.left_out),
            "log name": lambda name, owner: self._files.get(name, name),
            "command": self._counted("values on command lines", self._command),
            "program": self._program,
            "settings": self._counted("values of environment variables", self._environment),
            "name": self._counted("parts of names", lambda name, owner: self._names.name(name)),
            "path": self._counted("names of files", self._path),
            "address": self._address,
            "function": self._function,
            "operation": self._operation,
            "sentence": self._sentence,
        }

    def _counted(self, what: str, rule: Rule) -> Rule:
        def counting(value: object, owner: object) -> object:
            kept = rule(value, owner)
            if kept != value and "_cut" not in str(value):
                self.left_out[what] += 1
            return kept

        return counting

    def _code_with_matches(self, text: str, code: str | None) -> str:
        """Return a line's code. What a rule row found in a comment or a string follows it, as a comment."""
        code = code or lone_line(text if code is None else "")
        lost = [found for found in self._source_patterns if found.search(text) and not found.search(code)]
        return f"{code}  # {cut_down(text, self._matches.wording_in(text, lost))}" if lost else code

    def _source(self, text: str, owner: SourceLine | Guard) -> str:
        # The excerpt was made from the whole file, which shows whether the line begins inside a string.
        code = dict(owner.excerpt).get(owner.line) if isinstance(owner, SourceLine) else None
        return self._code(text, code and code.strip())

    def _excerpt(self, excerpt: tuple[tuple[int, str], ...], line: SourceLine) -> tuple[tuple[int, str], ...]:
        return excerpt if (line.file, line.line) in self._blamed else ()

    def _command(self, words: tuple[str, ...], process: Process) -> tuple[str, ...]:
        return self._commands.shape(words, bool(process.python))

    def _program(self, name: str, owner: Process | GpuHolder) -> str:
        if isinstance(owner, GpuHolder):
            # The driver lists any user's processes, with their folders and sometimes their arguments.
            return self._commands.program(re.split(r"[/\\]", name.partition(" ")[0])[-1], is_python=False)
        title = "".join(owner.command[:1])
        if len(name) == NAME_LENGTH and title.startswith(name):
            # The kernel's name stays the start of the title, by which a report finds the whole of that.
            return self._commands.program(title, bool(owner.python))[:NAME_LENGTH]
        return self._commands.program(name, bool(owner.python))

    def _environment(self, variables: dict[str, str], process: Process) -> dict[str, str]:
        return {
            name: value if self._is_setting(name, value) else self._names.alias(value)
            for name, value in variables.items()
        }

    def _path(self, path: str, owner: object) -> str:
        return path if path in self._named_paths or _OF_THE_SYSTEM.fullmatch(path) else self._names.alias(path)

    def _address(self, address: str, socket: Socket) -> str:
        """Return an address, unless it is a stranger's on the internet, such as a client's, that nothing waits on."""
        if socket.protocol == "unix":
            return self._path(address, socket)
        host, _, port = address.rpartition(":")
        is_the_jobs = address in self._awaited or host in self._local_hosts or _PRIVATE_ADDRESS.match(host)
        return address if is_the_jobs else f"{self._names.alias(host)}:{port}"

    @functools.cached_property
    def _own_wording(self) -> frozenset[str]:
        return listed("words") | listed("units") | words_in(sentences.templates().values())

    def _function(self, name: str, frame: Frame) -> str:
        """Return a function's name. A pasted line such as `#1 Ann Lee (12 points)` is read as a frame too."""
        if not _PROSE.fullmatch(name) or any(is_found(text, f"{name} [{frame.library}]") for text in self._of_frames):
            return name
        return self._names.alias(name)

    def _operation(self, what: str, gap: Gap) -> str:
        verb, _, path = what.partition(" ")
        return f"{verb} {self._path(path, gap)}" if verb == "reading" and "/" in path else what

    def _sentence(self, text: str, owner: object) -> str:
        """Return a sentence of hangdoctor's own, or only the known words of one that may quote another program."""
        if isinstance(owner, Gap) and owner.kind not in _QUOTING_GAPS:
            return text
        return cut_down(text, [*known_words(text, self._own_wording), *measures(text), *hosts_in(text, self._hosts)])
