"""Tells one pasted file's formats by content, and reads them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoctor.errors import InputError
from hangdoctor.formats import ps
from hangdoctor.formats.collectives import fr_trace, nccl_calls
from hangdoctor.formats.collectives.flight_recorder import DatedDump, is_pickle, parse_dated_dump
from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.formats.gpu import nvidia_smi
from hangdoctor.formats.gpu.amd_smi import parse_amd_tables
from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.formats.logs.tracebacks import FRAME, OPENING, WORKERS_FOLDER, parse_error_file
from hangdoctor.formats.paste.json_in_text import documents
from hangdoctor.formats.paste.pasted_lines import Origin, pasted_lines
from hangdoctor.formats.paste.provenance import taken_from
from hangdoctor.formats.stacks.clean_dumps import read_clean_dumps
from hangdoctor.formats.stacks.dumps import Dump, DumpedThread, DumpReader, false_headings
from hangdoctor.formats.stacks.pyspy_json import SpyThread, parse_dump
from hangdoctor.formats.stacks.stack_lines import FrameLine, ThreadLine
from hangdoctor.formats.text import MOST_LINE_CHARACTERS, decode, without_escapes
from hangdoctor.importers.files import GIVE_LESS
from hangdoctor.importers.logs import Written, kept_log, known_lines, wanted_patterns
from hangdoctor.importers.runs import last_run
from hangdoctor.importers.thinning import is_long, thinned
from hangdoctor.knowledge.rows import Rules
from hangdoctor.model import Driver, FlightRecord, Input, Log, RasCommunicator, Xid
from hangdoctor.phrases import shortened

_RANK_IN_NAME = re.compile(r"(?:rank[-_ .=]?|attempt_\d+/|(?:^|[/_.-])r|\d_(?=\d+_log\.))(\d{1,7})(?![\da-z])", re.I)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_LOG_RECORD = re.compile(r'"(?:log|message|msg|event|text)" ?: ?"')
_MOST_ERROR_LINES = 2000
MOST_LINES = 4_000_000


@dataclass(slots=True)
class Reading:
    name: str
    forms: list[str] = field(default_factory=list)
    skipped: str | None = None
    dumps: list[tuple[Origin, Dump]] = field(default_factory=list)
    logs: list[Log] = field(default_factory=list)
    drivers: list[Driver] = field(default_factory=list)
    rows: list[ps.PsRow] = field(default_factory=list)
    xids: list[Xid] = field(default_factory=list)
    flight_records: list[FlightRecord] = field(default_factory=list)
    communicators: list[nccl_calls.Communicator] = field(default_factory=list)
    ras: list[RasCommunicator] = field(default_factory=list)
    taken_from: tuple[str, ...] = ()
    dump: DatedDump | None = None
    """Set if the whole file is a Flight Recorder dump."""
    marked_ranks: set[int] = field(default_factory=set)
    """For a worker's file in torchrun's folder, the ranks that torch put before its tracebacks and timeouts."""
    earlier_runs: int = 0

    def summary(self) -> Input:
        return Input(self.name, tuple(self.forms), self.skipped, self.taken_from, self.earlier_runs)

    def add_forms(self, forms: Iterable[str]) -> None:
        self.forms += [form for form in forms if form not in self.forms]


def _dumps_of(threads: list[SpyThread]) -> list[Dump]:
    dumps: dict[int | None, Dump] = {}
    for thread in threads:
        name, state = thread.thread_name, "R" if thread.active else "S"
        ids = thread.os_thread_id, thread.thread_id
        dumped = DumpedThread(ThreadLine("py-spy", *ids, name, state, thread.owns_gil, main=name == "MainThread"))
        for position, frame in enumerate(thread.frames):
            dumped.frames.append(FrameLine("py-spy", "native" if frame.is_native else "python", frame.frame()))
            dumped.locals += [(position, local.name, local.repr) for local in frame.locals or () if local.repr]
        dumps.setdefault(thread.pid, Dump(thread.pid)).threads.append(dumped)
    return list(dumps.values())


def _is_one_document(text: str) -> bool:
    """Return whether the text is JSON, whole or cut short, and not a log with a record on each line."""
    if not _JSON_START.match(text):
        return False
    first, _, rest = text.lstrip().partition("\n")
    return not (first.rstrip().endswith("}") and (rest.strip() or _LOG_RECORD.search(first)))


def _read_json(reading: Reading, text: str, rank: int | None) -> bool:
    """Read the text as one JSON document. Return whether the reading now has a form."""
    data = text.encode(errors="replace")
    if text[0] == "[" and (threads := parse_dump(data)):
        reading.forms, reading.dumps = ["py-spy JSON"], [(Origin(rank=rank), dump) for dump in _dumps_of(threads)]
    elif dated := parse_dated_dump(reading.name, data):
        reading.forms, reading.flight_records, reading.dump = ["Flight Recorder"], [dated.record], dated
    elif text[0] == "{" and (replies := parse_ras(text)):
        reading.forms, reading.ras = ["NCCL RAS"], replies
    elif error := parse_error_file(data):
        traceback, raised_at = error
        lines = tuple(shortened(line, MOST_LINE_CHARACTERS) for line in traceback[:_MOST_ERROR_LINES])
        reading.forms = ["torchrun's error file"]
        reading.logs = [Log(reading.name, lines, rank=rank, places=tuple(range(len(lines))), raised_at=raised_at)]
    return bool(reading.forms)


def _take_documents(reading: Reading, text: str, rank: int | None) -> str:
    """Read the JSON that stands among other lines, as below a shell's prompt. Return those other lines."""
    others, position = [], 0
    for start, end in documents(text):
        document = Reading(reading.name)
        if _read_json(document, text[start:end], rank):
            reading.add_forms(document.forms)
            reading.dumps += document.dumps
            reading.ras += document.ras
            reading.flight_records += document.flight_records
            others.append(text[position:start])
            position = end
    return "".join((*others, text[position:]))


def _take_dumps(reading: Reading, lines: list[tuple[Origin, str]], rank: int | None) -> dict[Origin, Written]:
    """Read the stack dumps among the lines. Return each writer's other lines."""
    readers: dict[Origin, DumpReader] = defaultdict(DumpReader)
    others: dict[Origin, Written] = defaultdict(lambda: Written([], []))
    messages = false_headings(lines)
    for place, (origin, line) in enumerate(lines):
        is_of_a_dump = readers[origin].feed(line) and place not in messages
        if not is_of_a_dump or _is_also_logged(line):
            written = others[origin.or_rank(rank)]
            written.lines.append(line.strip())
            written.places.append(place)
    for origin, reader in readers.items():
        for dump in reader.dumps():
            # The rank is from the lines' prefix, or else a caption, or else the file's name.
            reading.dumps.append((origin.or_rank(dump.rank).or_rank(rank), dump))
            reading.add_forms(reader.forms)
    return others


def _is_also_logged(line: str) -> bool:
    """Return whether the log keeps a dump's line too: a traceback's frame, as of a crash, or a GPU kernel's."""
    return "<<<(" in line or (", in " in line and bool(FRAME.match(line.strip())))


def _read_tables(reading: Reading, text: str, lines: list[str]) -> bool:
    """Read the tools' tables and the Xids. Return whether there are any."""
    nvidia, amd = nvidia_smi.parse(text), parse_amd_tables(text)
    reading.drivers = nvidia + amd
    reading.rows = ps.parse_ps(lines)
    reading.xids = parse_xids(lines)
    reading.ras += parse_ras(text)
    tables = {"nvidia-smi": nvidia, "AMD SMI": amd, "ps": reading.rows, "dmesg": reading.xids, "NCCL RAS": reading.ras}
    reading.add_forms(form for form, records in tables.items() if records)
    return any(tables.values())


def _shows_a_wait(dump: Dump) -> bool:
    return bool(dump.unreadable) or any(thread.shows_a_wait for thread in dump.threads)


def _read_tables_and_logs(reading: Reading, writers: dict[Origin, Written], rules: Rules, is_json: bool) -> None:
    # A table may have lost its line ends, so its text is taken before long lines are shortened.
    text = "\n".join(line for written in writers.values() for line in written.lines)
    for written in writers.values():
        if max(map(len, written.lines)) > MOST_LINE_CHARACTERS:
            written.lines[:] = [shortened(line, MOST_LINE_CHARACTERS) for line in written.lines]
    lines = [line for written in writers.values() for line in written.lines]
    has_tables = _read_tables(reading, text, lines)
    has_stacks = any(_shows_a_wait(dump) for _, dump in reading.dumps)
    known = known_lines(lines, rules)
    # Whatever its words, text that is nothing else is a log.
    is_something_else = has_stacks or has_tables or is_json
    if known.telling or not is_something_else:
        reading.forms.append("log")
    if reading.forms:
        for origin, written in writers.items():
            reading.logs.append(kept_log(reading.name, origin.rank, written, known, len(writers)))


def _repaired_lines(text: str, rules: Rules) -> list[tuple[Origin, str]]:
    """Return each line with its writer. A long log is thinned first, unless it is JSON behind prefixes."""
    if is_long(text):
        start = "\n".join(line for _, line in pasted_lines(text[:MOST_LINE_CHARACTERS]))
        if not _is_one_document(start):
            text = thinned(text, wanted_patterns(rules))
    return list(pasted_lines(text))


def _read_nccl_calls(reading: Reading, text: str, lines: list[tuple[Origin, str]]) -> None:
    # Calls are lined up by counting them, so a long log is read as it was before it was thinned.
    whole = without_escapes(text).splitlines() if is_long(text) else (line for _, line in lines)
    reading.communicators = nccl_calls.parse_communicators(whole)
    if any(communicator.calls for communicator in reading.communicators):
        reading.forms.append("NCCL's calls")


def _take_printout(reading: Reading, lines: list[tuple[Origin, str]]) -> list[tuple[Origin, str]]:
    """Read what torch's fr_trace has printed. Return the lines without its frames."""
    texts = [line for _, line in lines]
    if records := fr_trace.parse_printout(reading.name, "\n".join(texts)):
        reading.flight_records += records
        reading.forms.append("fr_trace")
    frames = fr_trace.stack_lines(texts)
    return [pair for index, pair in enumerate(lines) if index not in frames]


def _read_lines(reading: Reading, text: str, lines: list[tuple[Origin, str]], rank: int | None, rules: Rules) -> None:
    if fr_trace.SIGN.search(text):
        lines = _take_printout(reading, lines)
    lines, reading.earlier_runs, late_from = last_run(lines, rules)
    if "nranks" in text:
        _read_nccl_calls(reading, text, lines)
    if WORKERS_FOLDER.match(reading.name):
        of_torch = (origin.rank for origin, line in lines if OPENING in line or "WorkNCCL" in line)
        reading.marked_ranks = {rank for rank in of_torch if rank is not None}
    writers = _take_dumps(reading, lines, rank)
    # Some logs hold nothing but prefixes, and then the last line is kept as it is.
    end = without_escapes(text.rstrip()[-MOST_LINE_CHARACTERS:]).strip()
    if end and not writers and not reading.dumps:
        writers[Origin(rank=rank)] = Written([end.splitlines()[-1].strip()], [len(lines)])
    if writers:
        _read_tables_and_logs(reading, writers, rules, _is_one_document(text))
    if late_from is not None:
        reading.logs = [replace(log, late_from=late_from) for log in reading.logs]


def _read_text(reading: Reading, text: str, rules: Rules) -> None:
    named = _RANK_IN_NAME.findall(reading.name)
    rank = int(named[-1]) if named else None
    if dumps := read_clean_dumps(text):
        reading.forms, reading.dumps = ["py-spy"], [(Origin(rank=rank), dump) for dump in dumps]
        return
    # JSON is first tried as it is, since what undoes a forum's changes could break one of its strings.
    if _is_one_document(text) and _read_json(reading, text.strip(), rank):
        return
    text = _take_documents(reading, text, rank)
    lines = _repaired_lines(text, rules)
    may_be_json = lines and lines[0][1].lstrip().startswith(("[", "{"))
    if may_be_json and _read_json(reading, "\n".join(line for _, line in lines).strip(), rank):
        return
    _read_lines(reading, text, lines, rank, rules)


def _check_length(name: str, text: str) -> None:
    """Refuse more lines than a real log of the largest size has. Each takes memory, however short it is."""
    if len(text) > MOST_LINES and text.count("\n") + text.count("\r") - text.count("\r\n") > MOST_LINES:
        raise InputError(f"{name} has more than {MOST_LINES:,} lines.", GIVE_LESS)


def read(name: str, data: bytes, rules: Rules) -> Reading:
    if is_pickle(data):
        if dated := parse_dated_dump(name, data):
            return Reading(name, ["Flight Recorder"], flight_records=[dated.record], dump=dated)
        return Reading(name, skipped="it is a pickle, but not a complete Flight Recorder dump")
    text = decode(data)
    if text is None:
        return Reading(name, skipped="it is binary")
    if not text.strip():
        return Reading(name, skipped="it is empty")
    _check_length(name, text)
    reading = Reading(name, taken_from=taken_from(text))
    _read_text(reading, text, rules)
    if not reading.forms:
        is_json = _is_one_document(text)
        reading.skipped = "it is JSON that is cut short or of an unknown kind" if is_json else "it is empty"
    return reading
