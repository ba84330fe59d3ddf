"""Labels and names of rule rows are for people, and change no verdict."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis import job as job_module
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.knowledge.rules import load_rules
from tests.support import recordings
from tests.support.recordings import RECORDINGS_TO_TRY
from tests.unit.analysis.test_endings import BUILT
from tests.unit.jobs import FUTEX, job, process, waiter

# Each of these words once meant something to the analysis.
LOADED = "a Ray manager's regular Event on a named pipe, in batch send"


def test_rewording_every_label_and_renaming_every_rule_changes_no_verdict(monkeypatch):
    expected = {name: recordings.gist_of(name) for name in RECORDINGS_TO_TRY}
    expected_built = {key: recordings.gist(capture) for key, (capture, *_) in BUILT.items()}
    rules = load_rules()
    reworded = replace(
        rules,
        wait=tuple(replace(row, name="x", doing=LOADED) for row in rules.wait),
        role=tuple(replace(row, name="x") for row in rules.role),
        log=tuple(replace(row, name="x", says=LOADED) for row in rules.log),
    )
    monkeypatch.setattr(job_module, "load_rules", lambda own: reworded)
    assert LOADED in hangdoctor.diagnose(BUILT["broken_by_fork"][0]).summary
    assert {name: recordings.gist(recordings.load(name)) for name in expected} == expected
    assert {key: recordings.gist(capture) for key, (capture, *_) in BUILT.items()} == expected_built


def test_the_built_in_rows_name_only_known_mechanisms():
    assert {name for row in load_rules().wait for name in (row.mechanism, *row.over)} <= MECHANISMS.keys()


@pytest.mark.parametrize("label", ["a frame", "a Ray-traced frame"])
def test_a_rows_label_is_shown_and_decides_nothing(label):
    rule = f'[[wait]]\nname = "frames"\nfile = "render.py"\nmechanism = "future"\ndoing = "{label}"\n'
    verdict = hangdoctor.diagnose(replace(job(process(1, waiter("next render.py", call=FUTEX))), rules=(rule,)))
    assert (verdict.state, verdict.cause, verdict.chain[0].doing) == ("hung", "queue_starved", label)
