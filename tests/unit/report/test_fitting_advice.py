"""Advice fits the job, or is left out; and a hung test run is told which test it is in."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.analysis.pipeline import survey
from hangdoctor.knowledge.catalog import remedies
from hangdoctor.model import Frame, OpenFile, Socket
from hangdoctor.report.advice.circumstances import CIRCUMSTANCES, CONDITION
from hangdoctor.report.advice.remedies import ADVICE_BY_ENDING
from tests.support import recordings
from tests.unit.jobs import FUTEX, SLEEP, job, on, process, waiter
from tests.unit.report.test_libraries import C10D, GETS, advice, two_ranks
from tests.unit.report.test_suggested_commands import all_advice


def test_advice_names_only_known_circumstances_and_uses_them_all():
    texts = [*all_advice(), *(remedy.if_slow for remedy in remedies().values())]
    texts += [text for row in ADVICE_BY_ENDING.values() for text in row.values()]
    conditions = [match[1] for text in texts for clause in text.split("; ") if (match := CONDITION.match(clause))]
    assert sum(len(CONDITION.findall(text)) for text in texts) == len(conditions), "a condition begins a clause"
    assert {term.removeprefix("not ") for terms in conditions for term in terms.split(", ")} == CIRCUMSTANCES.keys()


@pytest.mark.parametrize(
    ("name", "says", "never"),
    [
        ("files.request_with_no_answer", "give the request a timeout", "shorten"),
        ("files.request_with_a_long_timeout", "shorten the request's timeout", "give the request"),
        ("locks.forked_inside_with", "not fork", "["),
        ("locks.rlock_of_an_ended_thread", "take locks with", "process"),
        ("locks.rlock_of_an_ended_thread", "take locks with", "fork"),
        ("processes.pool_worker_killed", "ProcessPoolExecutor", "the log"),
        ("processes.result_of_a_killed_child", "oom", "ProcessPoolExecutor"),
        ("processes.result_of_a_failed_child", "the log", "oom"),
        ("threads.no_end_marker", "end marker", "["),
        ("threads.barrier_one_short", "timeout", "end marker"),
    ],
)
def test_recorded_hangs(name, says, never):
    said = advice(recordings.load(name))
    assert says in said
    assert never not in said


@pytest.mark.parametrize(
    ("call", "sent", "received", "says", "keeps_a_copy"),
    [
        (on("sendto", writing=True), 1 << 24, 0, "background", False),
        (on("recvfrom"), 1 << 24, 200, "background", False),
        (on("recvfrom"), 900, 300, "several requests", False),
        (on("recvfrom"), 200, 1 << 24, "several requests", True),
    ],
)
def test_a_slow_transfer_by_its_direction(call, sent, received, says, keeps_a_copy):
    socket = Socket("tcp", "connected", "10.0.0.1:4000", "10.0.0.2:443", sent=sent, received=received)
    file = OpenFile("socket", "socket:[1]", 3, 1, socket=socket)
    capture = job(process(1, waiter(call=replace(call, files=(file,)), counts=True)))
    assert hangdoctor.diagnose(capture).state == "slow"
    assert says in advice(capture)
    assert ("local copy" in advice(capture)) == keeps_a_copy


@pytest.mark.parametrize(
    ("frame", "is_the_trainer"),
    [
        ("fit site-packages/lightning/pytorch/trainer/trainer.py", True),
        ("apply_to_collection site-packages/lightning_utilities/core/apply_func.py", False),
        ("barrier site-packages/lightning/fabric/fabric.py", False),
    ],
)
def test_only_lightnings_trainer_gets_its_options(frame, is_the_trainer):
    assert ("ckpt_path" in advice(two_ranks(frame, f"barrier {C10D}"))) == is_the_trainer


PYTEST = Frame("pytest_pyfunc_call", "/env/site-packages/_pytest/python.py", 1)
FIXTURE = Frame("call_fixture_func", "/env/site-packages/_pytest/fixtures.py", 1)
UNITTEST = Frame("TestCase._callTestMethod", "/usr/lib/python3.11/unittest/case.py", 1)
WRAPPER = Frame("patched", "/job/helpers.py", 3)
TEST = Frame("TestData.test_prefetch", "/job/test_data.py", 7)


def seen_below(capture, *callers):
    """Return what is seen of a job whose first stack has these frames, outermost first, in place of its script's."""
    (host,) = capture.snapshots
    stacks = ((*host.stacks[0][:-1], *callers[::-1], host.stacks[0][-1]), *host.stacks[1:])
    verdict = hangdoctor.diagnose(replace(capture, snapshots=(replace(host, stacks=stacks),)))
    return [line.text for line in verdict.evidence if "test run" in line.text]


@pytest.mark.parametrize("callers", [(PYTEST, TEST), (PYTEST, WRAPPER, TEST), (UNITTEST, TEST, WRAPPER)])
def test_the_running_test_is_named(callers):
    named = ["the test run is in the test `TestData.test_prefetch` (test_data.py:7)"]
    assert seen_below(job(process(1, GETS)), *callers) == named
    parent = process(1, waiter("wait subprocess.py", call=on("wait4", child=2)))
    assert seen_below(job(parent, process(2, waiter("get queue.py", call=FUTEX), parent=1)), *callers) == named


def test_a_fixture_is_named_and_nothing_else_is_a_test():
    assert "`patched` (helpers.py:3)" in seen_below(job(process(1, GETS)), FIXTURE, WRAPPER)[0]
    assert seen_below(job(process(1, GETS)), TEST) == []
    assert seen_below(job(process(1, waiter(call=SLEEP, counts=True), waiter(state="R", counts=True))), WRAPPER) == []


def test_a_wait_is_not_paired_with_the_line_that_its_thread_had_gone_on_to():
    capture = job(process(1, waiter("get queue.py", "wait threading.py", call=FUTEX, wakes=True)))
    (host,) = capture.snapshots
    (thread,) = host.processes[0].threads
    elsewhere = (*host.stacks[0][:-1], Frame("<module>", "/job/train.py", 9))

    def line_shown(woke):
        samples = (*thread.samples[:-1], replace(thread.samples[-1], stack=len(host.stacks), woke=woke))
        record = replace(host.processes[0], threads=(replace(thread, samples=samples),))
        changed = replace(host, processes=(record,), stacks=(*host.stacks, elsewhere))
        return survey(replace(capture, snapshots=(changed,))).members[0].main.wait.place.line

    assert (line_shown(woke=True), line_shown(woke=False)) == (1, 9)
