"""Tells one pasted file's formats by content, and reads them."""

import re
from dataclasses import dataclass, field

from hangdoctor.errors import InputError
from hangdoctor.formats import ps
from hangdoctor.formats.collectives.flight_recorder import is_pickle, parse_flight_record
from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.formats.gpu import nvidia_smi
from hangdoctor.formats.gpu.amd_smi import parse_amd_tables
from hangdoctor.formats.logs.kernel import parse_xids
from hangdoctor.formats.logs.tracebacks import FRAME, parse_error_file
from hangdoctor.formats.paste.json_in_text import documents
from hangdoctor.formats.paste.pasted_lines import Origin, pasted_lines
from hangdoctor.formats.paste.provenance import taken_from
from hangdoctor.formats.stacks.dumps import Dump, DumpedThread, DumpReader, false_headings
from hangdoctor.formats.stacks.pyspy_json import SpyThread, parse_dump
from hangdoctor.formats.stacks.stack_lines import FrameLine, ThreadLine
from hangdoctor.formats.text import MOST_LINE_CHARACTERS, decode, without_escapes
from hangdoctor.importers.logs import Written, kept_log, known_lines, wanted_patterns
from hangdoctor.importers.thinning import thinned
from hangdoctor.knowledge.rules import Rules
from hangdoctor.model import Driver, FlightRecord, Input, Log, RasCommunicator, Xid
from hangdoctor.phrases import shortened

_RANK_IN_NAME = re.compile(r"(?:rank[-_ .=]?|attempt_\d+/|(?:^|[/_.-])r|\d_(?=\d+_log\.))(\d{1,7})(?![\da-z])", re.I)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_LOG_RECORD = re.compile(r'"(?:log|message|msg|event|text)" ?: ?"')
_MOST_ERROR_LINES = 2000
MOST_LINES = 4_000_000


@dataclass
class Reading:
    name: str
    forms: list[str] = field(default_factory=list)
    skipped: str | None = None
    dumps: list[tuple[Origin, Dump]] = field(default_factory=list)
    logs: list[Log] = field(default_factory=list)
    drivers: list[Driver] = field(default_factory=list)
    rows: list[ps.PsRow] = field(default_factory=list)
    xids: list[Xid] = field(default_factory=list)
    flight_record: FlightRecord | None = None
    ras: list[RasCommunicator] = field(default_factory=list)
    taken_from: tuple[str, ...] = ()

    def summary(self) -> Input:
        return Input(self.name, tuple(self.forms), self.skipped, self.taken_from)


def _from_json(threads: list[SpyThread]) -> list[Dump]:
    dumps: dict[int | None, Dump] = {}
    for each in threads:
        header = ThreadLine(
            "py-spy",
            each.os_thread_id,
            each.thread_id,
            each.thread_name,
            "R" if each.active else "S",
            each.owns_gil,
            each.thread_name == "MainThread",
        )
        thread = DumpedThread(header)
        for at, frame in enumerate(each.frames):
            thread.frames.append(FrameLine("py-spy", "native" if frame.is_native else "python", frame.frame()))
            thread.locals += [(at, local.name, local.repr) for local in frame.locals or () if local.repr]
        dumps.setdefault(each.pid, Dump(each.pid)).threads.append(thread)
    return list(dumps.values())


def _read_the_rest(reading: Reading, rest: dict[Origin, Written], rules: Rules, is_json: bool) -> None:
    whole = [line for written in rest.values() for line in written.lines]
    if not whole:
        return
    text = "\n".join(whole)
    for written in rest.values():
        if max(map(len, written.lines)) > MOST_LINE_CHARACTERS:
            written.lines[:] = [shortened(line, MOST_LINE_CHARACTERS) for line in written.lines]
    short = [line for written in rest.values() for line in written.lines]
    nvidia, amd = nvidia_smi.parse(text), parse_amd_tables(text)
    reading.drivers = nvidia + amd
    reading.rows = ps.parse_ps(short)
    reading.xids = parse_xids(short)
    reading.ras += parse_ras(text)
    known = known_lines(short, rules)
    found = {"nvidia-smi": nvidia, "AMD SMI": amd, "ps": reading.rows, "dmesg": reading.xids, "NCCL RAS": reading.ras}
    reading.forms += [form for form, present in found.items() if present and form not in reading.forms]
    has_stacks = any(dump.unreadable or any(each.shows_a_wait for each in dump.threads) for _, dump in reading.dumps)
    # Whatever its words, text that is nothing else is a log.
    if known.telling or not (has_stacks or any(found.values()) or is_json):
        reading.forms.append("log")
    if reading.forms:
        reading.logs += [
            kept_log(reading.name, origin.rank, written, known, len(rest)) for origin, written in rest.items()
        ]


def _is_one_document(text: str) -> bool:
    """JSON, whole or cut short, that is not a log with a record on each line."""
    if not _JSON_START.match(text):
        return False
    first, _, rest = text.lstrip().partition("\n")
    return not (first.rstrip().endswith("}") and (rest.strip() or _LOG_RECORD.search(first)))


def _last_line(text: str) -> str | None:
    last = without_escapes(text.rstrip()[-MOST_LINE_CHARACTERS:]).strip().splitlines()[-1:]
    return last[0].strip() if last else None


def _read_json(reading: Reading, text: str, rank: int | None) -> bool:
    data = text.encode(errors="replace")
    if threads := parse_dump(data) if text[0] == "[" else None:
        reading.forms, reading.dumps = ["py-spy JSON"], [(Origin(rank=rank), dump) for dump in _from_json(threads)]
    elif record := parse_flight_record(reading.name, data):
        reading.forms, reading.flight_record = ["Flight Recorder"], record
    elif replies := parse_ras(text) if text[0] == "{" else None:
        reading.forms, reading.ras = ["NCCL RAS"], replies
    elif error := parse_error_file(data):
        lines = tuple(shortened(line, MOST_LINE_CHARACTERS) for line in error[0][:_MOST_ERROR_LINES])
        reading.forms = ["torchrun's error file"]
        reading.logs = [Log(reading.name, lines, rank=rank, places=tuple(range(len(lines))), raised_at=error[1])]
    return bool(reading.forms)


def _without_documents(reading: Reading, text: str, rank: int | None) -> str:
    """Read the JSON that stands among other lines, as below a shell's prompt. Return those other lines."""
    others, at = [], 0
    for start, end in documents(text):
        document = Reading(reading.name)
        if _read_json(document, text[start:end], rank):
            reading.forms += [form for form in document.forms if form not in reading.forms]
            reading.dumps += document.dumps
            reading.ras += document.ras
            others.append(text[at:start])
            at = end
    return "".join((*others, text[at:]))


def _read_text(reading: Reading, text: str, rules: Rules) -> None:
    named = _RANK_IN_NAME.findall(reading.name)
    rank = int(named[-1]) if named else None
    # First as it is, since what undoes a forum's changes could break one of its strings.
    if _is_one_document(text) and _read_json(reading, text.strip(), rank):
        return
    text = _without_documents(reading, text, rank)
    start = "\n".join(line for _, line in pasted_lines(text[:MOST_LINE_CHARACTERS]))
    lines = list(pasted_lines(text if _is_one_document(start) else thinned(text, wanted_patterns(rules))))
    if (
        lines
        and lines[0][1].lstrip()[:1] in ("[", "{")
        and _read_json(reading, "\n".join(line for _, line in lines).strip(), rank)
    ):
        return
    readers: dict[Origin, DumpReader] = {}
    rest: dict[Origin, Written] = {}

    def log(writer: Origin, line: str, place: int) -> None:
        written = rest.get(writer) or rest.setdefault(writer, Written([], []))
        written.lines.append(line)
        written.places.append(place)

    messages = false_headings(lines)
    for place, (origin, line) in enumerate(lines):
        if origin not in readers:
            readers[origin] = DumpReader()
        is_of_a_dump = readers[origin].feed(line) and place not in messages
        # The frames of a crash are no wait, and the log keeps them, as it does those of a GPU's kernel.
        if not is_of_a_dump or (", in " in line and FRAME.match(line.strip())) or "<<<(" in line:
            log(origin if origin.rank is not None or rank is None else origin._replace(rank=rank), line.strip(), place)
    for origin, reader in readers.items():
        kept = [dump for dump in reader.dumps if dump.unreadable or any(thread.frames for thread in dump.threads)]
        reading.dumps += [
            (origin._replace(rank=next((r for r in (origin.rank, dump.rank) if r is not None), rank)), dump)
            for dump in kept
        ]
        reading.forms += [form for form in reader.forms if kept and form not in reading.forms]
    # Some logs hold nothing but prefixes.
    if not (rest or reading.dumps) and (last := _last_line(text)):
        log(Origin(rank=rank), last, len(lines))
    _read_the_rest(reading, rest, rules, _is_one_document(text))


def _check_length(name: str, text: str) -> None:
    """Refuse more lines than a real log of the largest size has. Each takes memory, however short it is."""
    if text.count("\n") + text.count("\r") - text.count("\r\n") > MOST_LINES:
        raise InputError(
            f"{name} has more than {MOST_LINES:,} lines.", "Give only the dumps and the end of the log: tail -n 100000."
        )


def read(name: str, data: bytes, rules: Rules) -> Reading:
    reading = Reading(name)
    if is_pickle(data):
        reading.flight_record = parse_flight_record(name, data)
        reading.forms = ["Flight Recorder"] if reading.flight_record else []
        reading.skipped = (
            None if reading.forms else "it is a pickle, but not a whole Flight Recorder dump of plain data"
        )
    elif (text := decode(data)) is None:
        reading.skipped = "it is binary"
    elif not text.strip():
        reading.skipped = "it is empty"
    else:
        _check_length(name, text)
        reading.taken_from = taken_from(text)
        _read_text(reading, text, rules)
        if not reading.forms:
            is_json = _is_one_document(text)
            reading.skipped = "it is JSON that is cut short or of an unknown kind" if is_json else "it is empty"
    return reading
