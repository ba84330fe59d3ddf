"""What redaction takes out of a capture, and what it leaves."""

import msgspec
import pytest

from hangdoctor.model import (
    CAPTURE_FORMAT,
    IN_MEMORY,
    Capture,
    Collective,
    FlightRecord,
    Guard,
    Log,
    Process,
    ProcessGroup,
    Snapshot,
    SourceLine,
)
from hangdoctor.redact import Privacy, redacted
from tests.support.secrets import PLAIN, PLANTED, TOKENS


def holding(text, host=None):
    """A capture with this text wherever a job's own text can be."""
    process = Process(1, command=("python", *text.split()), environment={"NCCL_X": text})
    call, group = Collective("0", 1, "all_reduce", stack=((text, text, 1),)), ProcessGroup("0", description=text)
    snapshot = Snapshot(
        host,
        processes=(process,),
        sources=(SourceLine("a.py", 1, text, guard=Guard(1, text, 2, 2)),),
        logs=(Log("out", (text,)),),
        flight_records=(FlightRecord(IN_MEMORY, entries=(call,), process_groups=(group,)),),
    )
    return Capture(CAPTURE_FORMAT, (snapshot,))


def text_of(capture):
    return msgspec.json.encode(capture).decode()


@pytest.mark.parametrize("at", range(len(PLANTED)))
def test_a_secret_is_removed_and_counted_once(at):
    clean = redacted(holding(PLANTED[at]), Privacy())
    assert [*TOKENS, *PLAIN][at] not in text_of(clean) and clean.removed
    assert redacted(clean, Privacy()) == clean


@pytest.mark.parametrize("text", ["token = queue.get()", "password = None", "/src/" + "0a" * 20 + "/train.py"])
def test_what_only_looks_like_a_secret_stays(text):
    assert redacted(holding(text), Privacy()) == holding(text)


def test_anonymize_gives_stable_aliases_and_leaves_loopback():
    text = "gpu-node-417 /home/mgarcia/runs 10.20.30.40 127.0.0.1 10.20.30.40"
    clean = redacted(holding(text, "gpu-node-417"), Privacy(anonymize=True))
    assert clean.snapshots[0].host == "host-1"
    assert clean.snapshots[0].logs[0].lines == ("host-1 /home/user-1/runs 198.18.0.1 127.0.0.1 198.18.0.1",)
    assert "mgarcia" not in text_of(clean) and "gpu-node-417" not in text_of(clean)


def test_logs_and_source_can_each_be_left_out():
    (no_logs,) = redacted(holding("x = 1"), Privacy(logs=False)).snapshots
    (no_source,) = redacted(holding("x = 1"), Privacy(source=False)).snapshots
    assert not no_logs.logs and no_logs.sources[0].text == "x = 1"
    assert no_source.logs and no_source.sources == (SourceLine("a.py", 1),)
