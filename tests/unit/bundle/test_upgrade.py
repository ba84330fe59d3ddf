"""Captures in the forms that earlier versions stored."""

import json

import msgspec
import pytest

import hangdoctor
from hangdoctor.bundle import archive
from hangdoctor.model import ProcessGroup
from tests.support import recordings

RULE = '[[wait]]\nname = "mine"\nfile = "mine.py"\n'


def opened(**snapshot):
    return archive.decode_capture("old", json.dumps({"format": 1, "snapshots": [snapshot]}).encode())


def test_members_by_group_become_groups():
    capture = opened(flight_records=[{"source": "trace_0", "rank": 0, "groups": {"0": [0, 1, 2, 3], "1": []}}])
    (record,) = capture.snapshots[0].flight_records
    assert record.process_groups == (ProcessGroup("0", members=((0, 4, 1),)), ProcessGroup("1"))


@pytest.mark.parametrize(("launched", "behind"), [((41, 40), 1), ((40, 41), 0), ((41, 41), None)])
def test_one_count_for_each_rank_still_names_the_rank_that_is_behind(launched, behind):
    ranks = [{"rank": rank, "launched": count} for rank, count in enumerate(launched)]
    capture = opened(live=False, ras=[{"name": "ab", "size": 2, "most_launched": 41, "ranks": ranks}])
    assert hangdoctor.diagnose(capture).culprit.rank == behind


@pytest.mark.parametrize("groups", [7, {"0": 7}, {"0": ["x"]}])
def test_a_damaged_old_record_is_refused(groups):
    with pytest.raises(hangdoctor.HangdoctorError, match="damaged"):
        opened(flight_records=[{"source": "trace_0", "groups": groups}])


@pytest.mark.parametrize("rules", [RULE + 'mechanism = "gone"', RULE + 'mechanism = "idle"\ngone = 1', "[[wait"])
@pytest.mark.parametrize("full", [False, True])
def test_stored_rules_that_no_longer_parse_are_skipped_with_a_gap(rules, full, tmp_path, save_in_process):
    stored = json.loads(msgspec.json.encode(recordings.load("locks.two_locks"))) | {"rules": [rules]}
    capture = archive.decode_capture("old", json.dumps(stored).encode())
    again = hangdoctor.load(hangdoctor.save(capture, tmp_path, full=full))
    for loaded in (capture, again):
        assert recordings.gist(loaded) == recordings.gist_of("locks.two_locks")
        assert [gap.what for gap in hangdoctor.diagnose(loaded).gaps].count("a stored --rules file") == 1
        assert loaded.rules == (rules,)
