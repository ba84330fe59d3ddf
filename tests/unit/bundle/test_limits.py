"""Small files that would swell past any real capture or log are refused before they take the memory."""

import gzip
import tracemalloc

import pytest

import hangdoctor
from hangdoctor.bundle import archive, limits
from hangdoctor.importers import reading
from tests.support import pastes, recordings

SWELLING = {
    "hosts": (b"[", b"{},", b"{}]}"),
    "processes": (b'[{"processes":[', b"{},", b"{}]}]}"),
    "stacks": (b'[{"stacks":[', b"[],", b"[]]}]}"),
    "log lines": (b'[{"logs":[{"name":"a","lines":[', b'"ab",', b'""]}]}]}'),
}


def bundle(start, item, end, times):
    capture = [b'{"format":1,"snapshots":' + start, *[item * 100_000] * times, end]
    return pastes.zipped({"manifest.json": [b'{"format":1}'], "capture.json": capture})


@pytest.mark.parametrize("what", SWELLING)
def test_a_capture_of_empty_records_is_refused_as_it_is_unpacked(what):
    data = bundle(*SWELLING[what], times=200)
    tracemalloc.start()
    with pytest.raises(hangdoctor.HangdoctorError, match="of memory"):
        archive.unpack("b.zip", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 << 20


@pytest.mark.parametrize(
    ("what", "limit"), [("hosts", "HOSTS"), ("processes", "PROCESSES"), ("log lines", "LOG_LINES")]
)
def test_too_many_records_of_one_kind(what, limit, monkeypatch):
    monkeypatch.setattr(limits, f"MOST_{limit}", 1000)
    with pytest.raises(hangdoctor.HangdoctorError, match=f"more than 1,000 {what}"):
        archive.unpack("b.zip", bundle(*SWELLING[what], times=1))


def test_bundles_share_one_allowance(monkeypatch):
    path = recordings.SAMPLES / "locks-two-locks.zip"
    monkeypatch.setattr(limits, "MOST_MEMORY_BYTES", 1 << 20)
    assert hangdoctor.load(path).snapshots
    with pytest.raises(hangdoctor.HangdoctorError, match="fewer bundles"):
        hangdoctor.load(*[path] * 100)


@pytest.mark.parametrize("line", [b"a\n", b"\n|\n", b"a\r", b"a\r\n"])
def test_too_many_short_lines(line, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(line * (reading.MOST_LINES + 1), 1))
    with pytest.raises(hangdoctor.HangdoctorError, match="more than 4,000,000 lines"):
        hangdoctor.load(tmp_path / "log.gz")
