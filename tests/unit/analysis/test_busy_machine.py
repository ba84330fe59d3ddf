"""What is left of a recording when hangdoctor, or the job, gets little of the machine."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Frame
from tests.support import recordings
from tests.unit.changes import each_process, each_sample


def with_threads(name, change):
    return each_process(recordings.load(name), lambda old: replace(old, threads=tuple(map(change, old.threads))))


@pytest.mark.parametrize("lost", [{"stack": None}, {"stack": None, "native": None}], ids=str)
def test_threads_that_end_before_their_stacks_are_read_still_come_and_go(lost):
    def unread(thread):
        samples = tuple(replace(sample, **lost) for sample in thread.samples)
        return thread if thread.main else replace(thread, samples=samples)

    assert hangdoctor.diagnose(with_threads("parties.each_timer_starts_the_next", unread)).state == "unknown"


@pytest.mark.parametrize("libc", ["libc.so.6", "libc-2.28.so", "libpthread.so.0", "ld-musl-x86_64.so.1"])
def test_threads_that_end_while_their_native_stacks_are_read_still_come_and_go(libc):
    (host,) = recordings.load("parties.each_timer_starts_the_next").snapshots

    def cut_short(thread):
        samples = tuple(replace(sample, stack=None, native=len(host.stacks)) for sample in thread.samples)
        is_whole = thread.main or thread in host.processes[0].threads[-2:]
        return thread if is_whole else replace(thread, samples=samples, name=None, ident=None)

    capture = with_threads("parties.each_timer_starts_the_next", cut_short)
    with_the_stump = replace(capture.snapshots[0], stacks=(*host.stacks, (Frame("??", library=libc),)))
    assert hangdoctor.diagnose(replace(capture, snapshots=(with_the_stump,))).state == "unknown"


def test_a_thread_that_is_mostly_queued_for_a_cpu_still_waits_for_the_gil():
    def queued(thread):
        caught = next((sample for sample in thread.samples if sample.lock and sample.lock.kind == "gil"), None)
        awake = {"state": "R", "call": None, "lock": None, "native": None, "kernel": None, "wchan": None}
        samples = (sample if sample is caught else replace(sample, **awake) for sample in thread.samples)
        return replace(thread, samples=tuple(samples)) if caught else thread

    capture = with_threads("locks.regex_keeps_the_gil", lambda thread: queued(thread) if thread.main else thread)
    assert hangdoctor.diagnose(capture).cause == "gil_held"


@pytest.mark.parametrize("index", range(3))
def test_a_poll_that_wakes_as_its_stack_is_read_has_not_moved(index):
    capture = recordings.load("files.stale_soft_lock")
    (host,) = capture.snapshots
    torn = (Frame("transition", "/opt/venv/site-packages/filelock/_fork.py", 95),)
    capture = replace(capture, snapshots=(replace(host, stacks=(*host.stacks, torn)),))
    capture = each_sample(capture, lambda old: replace(old, stack=len(host.stacks)) if old.index == index else old)
    assert recordings.gist(capture) == recordings.gist_of("files.stale_soft_lock")


@pytest.mark.parametrize(
    ("missed", "state"), [(slice(0, 1), "hung"), (slice(-1, None), "hung"), (slice(None), "unknown")]
)
def test_a_server_that_wakes_as_its_system_call_is_read_was_read_in_the_other_samples(missed, state):
    def without_calls(thread):
        lost = thread.samples[missed] if thread.main else ()
        samples = (replace(sample, call=None) if sample in lost else sample for sample in thread.samples)
        return replace(thread, samples=tuple(samples))

    assert hangdoctor.diagnose(with_threads("on_uvicorn.batcher_died", without_calls)).state == state
