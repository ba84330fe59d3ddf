"""What is left of a recording when hangdoctor, or the job, gets little of the machine."""

import pytest
from msgspec.structs import replace

import hangdoctor
from tests.support import recordings
from tests.unit.changes import each_process


def with_threads(name, change):
    return each_process(recordings.load(name), lambda old: replace(old, threads=tuple(map(change, old.threads))))


@pytest.mark.parametrize("lost", [{"stack": None}, {"stack": None, "native": None}], ids=str)
def test_threads_that_end_before_their_stacks_are_read_still_come_and_go(lost):
    def unread(thread):
        return thread if thread.main else replace(thread, samples=tuple(replace(s, **lost) for s in thread.samples))

    assert hangdoctor.diagnose(with_threads("parties.each_timer_starts_the_next", unread)).state == "unknown"


def test_a_thread_that_is_mostly_queued_for_a_cpu_still_waits_for_the_gil():
    def queued(thread):
        caught = next((each for each in thread.samples if each.lock and each.lock.kind == "gil"), None)
        awake = {"state": "R", "call": None, "lock": None, "native": None, "kernel": None, "wchan": None}
        samples = (each if each is caught else replace(each, **awake) for each in thread.samples)
        return replace(thread, samples=tuple(samples)) if caught else thread

    capture = with_threads("locks.regex_keeps_the_gil", lambda each: queued(each) if each.main else each)
    assert hangdoctor.diagnose(capture).cause == "gil_held"
