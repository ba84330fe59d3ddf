"""A default bundle gives the verdict of all that was read. The tests of pastes and logs check it too, as they load."""

import pytest

import hangdoctor
from hangdoctor.api import loading, saving
from tests.support import logs, recordings
from tests.support.posting import check_verdict_survives, decisive, posted
from tests.support.thorough import sampled


@pytest.mark.parametrize("name", sampled([*recordings.names(), *recordings.sample_names()], 80))
def test_of_a_recording(name):
    capture = posted(recordings.load(name))
    assert recordings.gist(capture) == recordings.gist_of(name)
    assert hangdoctor.diagnose(capture).fingerprint == hangdoctor.diagnose(recordings.load(name)).fingerprint


@pytest.mark.parametrize("name", sampled(recordings.sample_names()[::3], 8))
def test_of_a_bundle_that_was_made_from_a_default_one(name):
    check_verdict_survives(posted(recordings.load(name)))


TIMEOUT = "RuntimeError: DataLoader timed out after 120 seconds\n"


def test_that_a_log_went_on_is_kept_without_its_words(tmp_path):
    stalled, recovered = (posted(logs.loaded(tmp_path, text)) for text in (TIMEOUT, TIMEOUT + "Dear Ingeborg\n"))
    assert [hangdoctor.diagnose(capture).state for capture in (stalled, recovered)] == ["hung", "unknown"]
    assert "Ingeborg" not in str(recovered) and recovered.removed["unknown log lines"] == 1


def test_which_rank_counted_less_is_kept_without_the_counts(tmp_path):
    counts = {0: 904419, 1: 904419, 2: 904417, 3: 904419}
    text = "".join(
        f"[rank{rank}]: billed {at}\n" for at in range(904415, 904420) for rank in counts if at <= counts[rank]
    )
    capture = posted(logs.loaded(tmp_path, text))
    assert hangdoctor.diagnose(capture).culprit.rank == 2 and "9044" not in str(capture)


def test_files_keep_their_order_without_their_names(tmp_path):
    failure = 'Traceback (most recent call last):\n  File "train.py", line {}, in <module>\nValueError: no\n'
    capture = posted(logs.loaded(tmp_path, {"agnes.log": failure.format(3), "Worker.log": failure.format(9)}))
    assert hangdoctor.diagnose(capture).culprit.line == 9 and "agnes" not in str(capture)


def test_a_users_own_row_still_matches(tmp_path):
    rows = r"""[[log]]
name = "own"
pattern = 'ledger (?P<who>\w+) jammed for (?P<seconds>\d+)'
says = "the ledger is jammed"
stalled = true"""
    (tmp_path / "job.log").write_text("ledger ingeborg jammed for 321\n")
    (capture,) = loading.gather([str(tmp_path / "job.log")], (rows,))
    after = posted(capture)
    assert hangdoctor.diagnose(after).stalled_s == 321 and "ingeborg" not in str(after)
    assert decisive(hangdoctor.diagnose(after)) == decisive(hangdoctor.diagnose(capture))


def test_a_verdict_that_the_bundle_loses_is_warned_of(tmp_path, save_in_process, monkeypatch):
    capture, warnings = recordings.load("locks.two_locks"), []
    monkeypatch.setattr(saving, "postable", lambda capture, verdict: recordings.load("threads.producer_died"))
    saving.diagnose_and_save(capture, saving.Privacy(), str(tmp_path), warnings.append)
    assert len(warnings) == 1 and "cause" in warnings[0] and "--full" in warnings[0]


def test_a_capture_whose_analysis_fails_is_saved_without_its_contents(tmp_path, save_in_process, monkeypatch):
    capture = logs.loaded(tmp_path, "Dear Ingeborg\n")
    monkeypatch.setattr(saving, "Diagnosis", lambda capture: 1 / 0)
    with pytest.raises(hangdoctor.HangdoctorError, match="attach it"):
        saving.diagnose_and_save(capture, saving.Privacy(), str(tmp_path / "b.zip"), print)
    saved = hangdoctor.load(tmp_path / "b.zip")
    assert saved.snapshots[0].logs and "Ingeborg" not in str(saved)
