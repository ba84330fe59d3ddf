"""The rule for each kind of the job's text, set up with what the whole capture and its verdict show."""

import re
from collections import Counter
from collections.abc import Iterator

from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.names import HEARTBEAT, NUMBERED_WORKER
from hangdoctor.knowledge.ranks import COMMUNICATOR_THREAD, TITLE
from hangdoctor.knowledge.rows import Rules, pattern
from hangdoctor.knowledge.rules import load_rules
from hangdoctor.model import IN_MEMORY, Capture, Verdict
from hangdoctor.postable.code import Code
from hangdoctor.postable.commands import Commands
from hangdoctor.postable.fields import Kind
from hangdoctor.postable.logs import LogCutter
from hangdoctor.postable.messages import kept_sentence
from hangdoctor.postable.names import Names
from hangdoctor.postable.paths import Paths
from hangdoctor.postable.settings import kept_settings
from hangdoctor.postable.walking import Rule


def _code_of(capture: Capture) -> Iterator[str]:
    """Yield the names in the job's code, which a bundle has anyway."""
    for snapshot in capture.snapshots:
        yield from {f"{frame.function} {frame.file or ''}" for stack in snapshot.stacks for frame in stack}
        for line in snapshot.sources:
            yield from (*line.takes, *line.holds, *(code for number, code in line.excerpt if number == line.line))


def _file_names(capture: Capture) -> Iterator[str]:
    yield from (source.name for source in capture.inputs)
    for snapshot in capture.snapshots:
        yield from (log.name for log in snapshot.logs)
        yield from (record.source for record in snapshot.flight_records if record.source != IN_MEMORY)


def _patterns_of_names(rows: Rules) -> list[re.Pattern[str]]:
    """Return all that the analysis looks for in the name of a thread, a task or a process."""
    of_roles = [text for row in rows.role for text in (row.thread, row.command) if text]
    titles = libraries.texts(lambda library: (*library.processes.python, *library.processes.worker_titles))
    of_libraries = COMMUNICATOR_THREAD, TITLE, NUMBERED_WORKER
    return [*map(pattern, (*of_roles, *titles)), HEARTBEAT, *(known.compiled for known in of_libraries)]


def text_rules(capture: Capture, verdict: Verdict, verdict_text: str, left_out: Counter[str]) -> dict[Kind, Rule]:
    """Return the rules, which count what they leave out. The verdict is that of the whole capture."""

    def counted(what: str, rule: Rule) -> Rule:
        def counting(value: object, owner: object) -> object:
            kept = rule(value, owner)
            if kept != value and "_cut" not in str(value):
                left_out[what] += 1
            return kept

        return counting

    rows = load_rules(capture.rules)
    named_hosts = (*(snapshot.host for snapshot in capture.snapshots), *(gap.host for gap in verdict.gaps))
    hosts = set(filter(None, named_hosts))
    names = Names(_code_of(capture), _patterns_of_names(rows))
    file_names = names.files(_file_names(capture))
    commands = Commands(names, [pattern(row.command) for row in rows.role if row.command])
    code = Code(rows, verdict)
    logs = LogCutter(capture, rows, hosts)
    paths = Paths(capture, verdict_text, names)
    return {
        "source": counted("comments and strings", code.source),
        "excerpt": code.excerpt,
        "function": code.function,
        "log": lambda lines, log: logs.lines(lines, left_out),
        "log name": lambda name, owner: file_names.get(name, name),
        "command": counted("values on command lines", commands.command),
        "program": commands.program,
        "settings": counted("values of environment variables", kept_settings),
        "name": counted("parts of names", lambda name, owner: names.name(name)),
        "path": counted("names of files", paths.path),
        "address": paths.address,
        "operation": paths.operation,
        "sentence": lambda text, owner: kept_sentence(text, owner, hosts),
    }
