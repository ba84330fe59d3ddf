"""Hosts that have nothing to do with each other."""

import itertools

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.api.loading import merged
from hangdoctor.report.render import screen
from tests.support import recordings
from tests.unit import changes

HANGS = [
    "locks.two_locks",
    "threads.producer_died",
    "processes.pool_worker_on_a_socket",
    "training.barrier_on_one_of_two",
]


def on(host, name):
    return changes.each_snapshot(recordings.load(name), lambda snapshot: replace(snapshot, host=host))


def told(hang):
    return hang.culprit.host, hang.cause, hang.culprit.line


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(HANGS, 2)))
def test_two_hangs_are_both_reported(first, second):
    parts = on("pod-a", first), on("pod-b", second)
    verdict = hangdoctor.diagnose(capture := merged(parts))
    alone = list(map(hangdoctor.diagnose, parts))
    assert sorted(map(told, (verdict, *verdict.other_hangs))) == list(map(told, alone))
    said = screen.plain(screen.report(verdict, capture, 300))
    assert all(hang.culprit.host in said and hang.cause in said and f":{hang.culprit.line}" in said for hang in alone)


def test_a_job_at_work_does_not_hide_another_pods_hang():
    parts = on("pod-a", "threads.counts_in_an_attribute"), on("pod-b", "processes.pool_worker_on_a_socket")
    verdict = hangdoctor.diagnose(merged(parts))
    assert verdict.state == "progressing"
    assert list(map(told, verdict.other_hangs)) == [told(hangdoctor.diagnose(parts[1]))]


def test_a_job_at_work_is_not_listed():
    verdict = hangdoctor.diagnose(merged([on("a", "locks.two_locks"), on("b", "threads.counts_in_an_attribute")]))
    assert verdict.proven and not verdict.other_hangs


def test_the_hosts_of_one_job_are_one_hang():
    captures = [capture for capture in map(recordings.load, recordings.sample_names()) if len(capture.snapshots) > 1]
    assert captures and not any(hangdoctor.diagnose(capture).other_hangs for capture in captures)


def test_two_captures_of_one_job_are_one_hang():
    first = recordings.load("locks.two_locks")
    later = changes.each_snapshot(first, lambda old: replace(old, started_at=(old.started_at or 0) + 9))
    assert len((both := merged([first, later])).snapshots) == 2 and not hangdoctor.diagnose(both).other_hangs


def test_many_fit_the_screen():
    verdict = hangdoctor.diagnose(capture := merged([on(f"pod-{index}", "locks.two_locks") for index in range(30)]))
    said = screen.plain(screen.report(verdict, capture, 300))
    assert len(verdict.other_hangs) == 29 and "21 more, which --json lists" in said
