"""Every recording and sample bundle keeps its verdict. `python -m tests.record --help` says how to change them."""

import json

import msgspec
import pytest
from msgspec.structs import replace

import hangdoctor
from tests.support import recordings, scenarios
from tests.support.harness import members
from tests.support.thorough import sampled

VERDICTS = recordings.read_verdicts()
CORRECTED = {
    # The bundle has no records, and ranks that stand on one line may still have made different calls.
    "standin-gpu-all-ranks-wait.zip": {"cause": "unknown", "confidence": "low"},
}
# These hold no variables of their loops, so nothing shows that the loops do no work.
WITHOUT_LOOP_STATE = (
    "files-polls-the-lock-of-another-run.zip",
    "threads-search-that-never-narrows.zip",
    "training-spawned-rank-polls.zip",
)
RETIRED = ("energy_j", "retransmits", "queued_collectives", "query")
WITH_A_SENTENCE = [name for name in recordings.names() if "says" in scenarios.EXPECTED.get(name, ())]
PLACE = ("waits_in", "cause", "culprit")


def without_retired(record):
    """Return a stored record less the keys that nothing reads any longer."""
    if {"kind", "first", "last"} <= record.keys():
        return {key: value for key, value in record.items() if key != "bare" and value != []}
    return {key: value for key, value in record.items() if key not in RETIRED or isinstance(value, str)}


def test_every_scenario_has_a_recording_and_a_verdict():
    assert recordings.names() == sorted(VERDICTS) == sorted(scenarios.EXPECTED), "run python -m tests.record"


@pytest.mark.parametrize("name", recordings.names())
def test_recording(name):
    assert recordings.gist_of(name) == VERDICTS[name]
    scenarios.check_verdict(name, recordings.load(name), VERDICTS[name])


@pytest.mark.parametrize("name", sampled(WITH_A_SENTENCE, 6))
def test_what_a_recordings_report_says(name, tmp_path, save_in_process):
    scenarios.check_report(name, members(hangdoctor.save(recordings.load(name), tmp_path))["report.md"])


@pytest.mark.parametrize("name", recordings.sample_names())
def test_sample_opens_whole_and_gives_its_verdict(name):
    inside, capture = members(recordings.SAMPLES / name), hangdoctor.load(recordings.SAMPLES / name)
    assert capture == recordings.load(name)
    assert json.loads(msgspec.json.encode(capture)) == json.loads(inside["capture.json"], object_hook=without_retired)
    if name in WITHOUT_LOOP_STATE:
        assert recordings.gist(replace(capture, timeout_s=0))["state"] == "unknown"
        return
    shipped = json.loads(inside["verdict.json"]) | CORRECTED.get(name, {})
    if "certificate" in shipped:
        assert recordings.gist(capture) == {key: shipped[key] for key in recordings.CONTRACT}
        return
    # These were written when a stall of any age was hung.
    now, at_any_age = recordings.gist(capture), recordings.gist(replace(capture, timeout_s=0))
    assert [at_any_age[key] for key in ("state", *PLACE)] == [shipped[key] for key in ("state", *PLACE)]
    assert [now[key] for key in PLACE] == [shipped[key] for key in PLACE]
    is_young = at_any_age["certificate"] == "open" and not capture.history
    assert now["state"] == ("unknown" if is_young else shipped["state"])
    assert now["proven"] >= shipped["proven"]
