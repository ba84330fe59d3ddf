"""A bundle keeps hangdoctor's own account of a gap whole, and cuts the paths in it like any others."""

import pytest

from hangdoctor.cluster import failures
from hangdoctor.cluster.protocol import NO_PROCESS, Reply, hello_line
from hangdoctor.model import CAPTURE_FORMAT, Capture, Frame, Gap, Snapshot
from hangdoctor.postable import messages
from hangdoctor.system.child import Outcome
from tests.support.posting import posted

NOT_SENT = "hangdoctor was not found there, and it could not be sent: "


def kept(gap, **fields):
    return posted(Capture(CAPTURE_FORMAT, (Snapshot(gaps=(gap,), **fields),))).snapshots[0].gaps[0]


def reason_for(*lines):
    reply = Reply()
    for line in lines:
        reply.feed(line)
    return failures.gap("gpu01", reply, ["hangdoctor"]).why


@pytest.fixture
def without_templates(monkeypatch):
    """The report's words are kept too, but a gap must not become unreadable when a report is reworded."""
    monkeypatch.setattr(messages.sentences, "templates", dict)
    monkeypatch.setattr(messages, "_own_wording", messages._own_wording.__wrapped__)
    return lambda why: messages.kept_sentence(why, Gap("failed", "Python stacks", why), set())


@pytest.mark.parametrize(
    "why",
    [
        Outcome(stalled=True).gap().why,
        reason_for(),
        reason_for(hello_line(None, None)),
        reason_for(hello_line(None, None), "hangdoctor:data AAAA"),
        reason_for("hangdoctor:hello {"),
        NO_PROCESS,
        NOT_SENT + "its Python 3.8 is older than 3.10",
        NOT_SENT + "its launcher does not forward standard input",
        NOT_SENT + "there is no pip here to get the wheels for its Python 3.13t",
        "with musl, a CPython before 3.11.2 is not supported",
        "py-spy printed something that is not a dump",
    ],
)
def test_hangdoctors_own_reason_stays_whole(without_templates, why):
    assert without_templates(why) == why


@pytest.mark.parametrize("why", ["Python 3.141592", "before 9.04417", "Python 3.10.4.904417"])
def test_a_number_that_is_no_version_is_cut(without_templates, why):
    assert why.split()[-1] not in without_templates(why)


@pytest.mark.parametrize("words", ["", "reading ", "the lines of "])
@pytest.mark.parametrize("path", ["/data/Zelda Quine/run.log", "Quine/run.log"])
def test_a_path_is_cut_unless_it_is_a_frames_file(words, path):
    gap = Gap("stalled", words + path, "the read did not return in time")
    assert "Quine" not in kept(gap).what and kept(gap).what.startswith(words)
    assert kept(gap, stacks=((Frame("main", path, 1),),)) == gap


def test_a_path_of_the_system_stays():
    gap = Gap("stalled", "free space in /dev/shm", "the read did not return in time")
    assert kept(gap) == gap
