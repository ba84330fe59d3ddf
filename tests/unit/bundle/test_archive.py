"""A capture comes out of a bundle as it went in."""

import io
import zipfile

import pytest

from hangdoctor.bundle import archive
from hangdoctor.errors import InputError
from tests.support import recordings
from tests.support.harness import members
from tests.support.pastes import zipped


@pytest.fixture
def capture():
    return recordings.load("locks-two-locks.zip")


def test_round_trip(capture):
    data = archive.pack(capture, {"report.md": "text"})
    assert archive.unpack("b.zip", data) == capture
    assert zipfile.ZipFile(io.BytesIO(data)).namelist() == ["manifest.json", "report.md", "capture.json"]


def test_a_bundle_that_was_unpacked_and_zipped_again(capture):
    inside = members(io.BytesIO(archive.pack(capture, {})))
    assert (
        archive.unpack("b.zip", zipped({f"folder/{name}": [text.encode()] for name, text in inside.items()})) == capture
    )


def test_a_capture_over_the_limit_is_not_inflated(capture, monkeypatch):
    monkeypatch.setattr(archive, "MOST_CAPTURE_BYTES", 1000)
    with pytest.raises(InputError, match="larger than"):
        archive.unpack("b.zip", archive.pack(capture, {}))
