"""Text cannot show that a job still waits, so its headline claims only the stall."""

import pytest

from hangdoctor.report.render.shared_lines import headline
from tests.unit.importers.test_dead_jobs import MISMATCH, verdict_on, watchdog


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (watchdog(0), "STALLED where the text ends, after at least 10m"),
        ("nfs: server filer not responding, still trying\n", "STALLED where the text ends"),
    ],
)
def test_a_log_that_ends_in_a_stall(tmp_path, text, said):
    verdict = verdict_on(tmp_path, text)
    assert (verdict.state, verdict.from_text) == ("hung", True) and headline(verdict).startswith(said)


def test_calls_that_differ_never_recover(tmp_path):
    verdict = verdict_on(tmp_path, MISMATCH)
    assert not verdict.from_text and headline(verdict).startswith("HUNG")
