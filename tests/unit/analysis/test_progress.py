"""The burden of proof: what a loop's samples must show before it is called hung, and before it is called healthy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hangdoctor.analysis.progress.changes import trend
from hangdoctor.model import Gap, Part, Party, iterator_name
from tests.unit.builder import PID, RISING, SAME, thread, verdict

HEALTHY = ("progressing", "slow")
HEADS = ["while not done:", "while n < limit:", "while not job.finished():", "while job.result is None:"]
NAMES = ["total", "step", "attempt", "retries", "waited", "heartbeat", "t", "last_value", "x"]
POLL = "while not os.path.exists(marker):\n    print('not yet')\n    time.sleep(1)"
RETRY = """
    for n in range(10**6):
        try:
            return connect(address)
        except OSError:
            logging.info("failed %d", n)
            time.sleep(1)
"""


def working(head, pause="time.sleep(0.1)"):
    return f"{head}\n    work(job)\n    {pause}"


@pytest.mark.parametrize("head", [*HEADS, "while True:", "for item in items:"])
@pytest.mark.parametrize("doing", ["sleep", "running"])
def test_change_outranks_the_form_of_the_loop(head, doing):
    assert verdict(working(head), thread([3], {"job.total": RISING}, doing)).state in HEALTHY


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("doing", "cause"), [("sleep", "sleeping"), ("running", "busy_loop")])
def test_a_loop_that_was_read_whole_and_is_the_same_is_hung(head, doing, cause):
    found = verdict(working(head), thread([3], {"job.total": SAME}, doing))
    assert (found.state, found.cause) == ("hung", cause)
    assert "none of the data that its loop can access changed" in found.evidence[0].text


@pytest.mark.parametrize("head", [*HEADS, "while True:", "for item in items:"])
@pytest.mark.parametrize("doing", ["sleep", "running"])
@pytest.mark.parametrize("lack", [{"unread": "a Tensor object"}, {"read": False}, {"wakes": None, "read": False}])
def test_unread_is_not_still(head, doing, lack):
    assert verdict(working(head), thread([3], {"job.total": SAME}, doing, **lack)).state == "unknown"


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("how", [{"doing": "running", "goes_round": False}, {"doing": "long sleep", "wakes": False}])
def test_one_long_iteration_is_no_repetition(head, how):
    assert verdict(working(head), thread([3], {"job.total": SAME}, **how)).state == "unknown"


def test_a_long_sleep_that_only_some_iterations_make_is_reported_with_its_end():
    source = "for step in steps:\n    if step == 3:\n        time.sleep(3600)"
    found = verdict(source, thread([3], {"step": SAME}, "long sleep", wakes=False))
    assert (found.state, found.cause, found.culprit.line) == ("unknown", "sleeping", 3)
    assert found.summary == "the main thread is in a deliberate pause, which ends in 50m 00s"


def test_a_rising_step_counts_where_the_kernel_counts_nothing():
    assert verdict(working("while not done:"), thread([3], {"step": RISING}, wakes=None, read=False)).state in HEALTHY


def test_a_bare_poll_needs_no_whole_read():
    assert verdict(POLL, thread([3], unread="a Client object")).state == "hung"


def test_the_jobs_own_function_is_not_known_by_its_name():
    found = verdict(POLL, thread([3], unread="a Client object", own_functions=("exists",)))
    assert found.state == "unknown"


@pytest.mark.parametrize(
    ("test", "body", "state"),
    [
        ("os.path.exists('marker')", "print(n)", "hung"),
        ("os.path.exists('marker')", "pass", "unknown"),
        ("os.path.exists('stop')", "print(n)", "slow"),
        ("flag.exists()", "print(n)", "slow"),
        ("os.path.exists('marker')", "work(n)", "slow"),
    ],
)
def test_counting_beside_a_test_for_a_file(test, body, state):
    source = f"flag = Path('STOP')\nwhile not {test}:\n    n += 1\n    {body}\n    time.sleep(1)"
    assert verdict(source, thread([5], {"n": RISING})).state == state


def test_a_loop_that_a_clock_ends_is_only_a_sleep():
    source = "while time.time() < end:\n    time.sleep(1)"
    assert verdict(source, thread([2], {"end": SAME}, unread="the state of time.time")).state == "unknown"


@pytest.mark.parametrize(
    ("lines", "parts", "state"),
    [
        ([6], {"n": RISING, "address": SAME}, "hung"),
        ([6], {"n": RISING, "address": RISING}, "slow"),
        ([6], {"n": [0, 1, 0, 1, 0]}, "unknown"),
        ([6], {"n": RISING, "client.calls": RISING}, "unknown"),
        ([3], {"n": SAME}, "unknown"),
    ],
    ids=["fails", "next item", "starts again", "something moves", "within the attempt"],
)
def test_retries(lines, parts, state):
    assert verdict(RETRY, thread(lines, parts, unread="a socket")).state == state


@pytest.mark.parametrize("items", ["range(10**6)", "itertools.count()"])
@pytest.mark.parametrize("doing", ["sleep", "queue"])
def test_moving_between_a_retrys_attempt_and_its_pause_is_no_progress(items, doing):
    source = RETRY.replace("range(10**6)", items).replace("time.sleep(1)", "orders.get(timeout=1)")
    assert verdict(source, thread([6, 6, 3], {"n": RISING}, doing, unread="a socket")).state == "unknown"


def test_a_new_reply_to_each_poll_is_no_progress():
    source = "while True:\n    reply = get(url)\n    if reply.ok:\n        break\n    time.sleep(1)"
    assert verdict(source, thread([5], {"reply": RISING}, opaque=("reply",), unread="a reply")).state == "unknown"


def test_a_clock_is_no_progress_whatever_it_is_called():
    source = "while not check():\n    x = time.time()\n    time.sleep(1)"
    assert verdict(source, thread([3], {"x": RISING}, unread="the state of time.time")).state == "unknown"


@pytest.mark.parametrize(("total", "state"), [(RISING, "slow"), (SAME, "hung")])
def test_a_loop_on_is_alive_is_judged_by_that_thread(total, state):
    source = "while worker.is_alive():\n    n += 1\n    time.sleep(1)\n" + working("while not done:")
    found = verdict(source, thread([3], {"n": RISING}, parties=(Party("thread", 2),)), thread([6], {"total": total}))
    assert (found.state, found.culprit.line) == (state, 6)


@given(st.sampled_from(HEADS), st.sampled_from(NAMES), st.sampled_from(NAMES), st.sampled_from(["ok", "waiting"]))
def test_no_name_or_word_makes_a_working_thread_hung(head, variable, name, word):
    source = f"while not finished:\n    time.sleep(1)\n{head}\n    {variable} += 1\n    time.sleep(1)"
    assert verdict(source, thread([2]), thread([5], {variable: RISING}, name=name), log=[word]).state != "hung"


def test_a_process_that_was_read_in_part_is_not_hung_for_want_of_a_helper():
    gap = Gap("skipped", "Python stacks", "the deadline came first", pid=PID)
    assert [verdict(POLL, thread([3]), gaps=gaps).state for gaps in ([], [gap])] == ["hung", "unknown"]


def test_the_variable_of_a_quick_for_is_named_although_only_its_iterator_was_seen_to_change():
    class racing(thread):
        def state(self, index):
            return replace(super().state(index), parts=(Part(iterator_name(1), (index,)), Part("row", (5, 6))))

    found = verdict("for row in range(10**9):\n    work(row)", racing([2], {"row": RISING}, "running"))
    assert found.summary.endswith("row went from 1 to 5 (1.0/s)")


def test_a_healthy_job_gets_its_place_step_and_rate():
    found = verdict(working("while not done:"), thread([2], {"loss": RISING, "step": [0, 10, 20, 30, 40]}, "running"))
    assert found.summary == "the main thread advances at train.py:2: step went from 0 to 40 (10/s)"


def test_seen_owns_up_to_what_moved():
    found = verdict(POLL, thread([3]), log=["not yet"] * 4)
    assert found.evidence[0].text == (
        "5 samples in 4 s: the main thread ran, but its loop only checks a condition, sleeps or logs; "
        "the job's logs got 4 new lines"
    )


@given(st.lists(st.sets(st.integers(0, 1), min_size=1), min_size=4, max_size=7), st.sets(st.integers(0, 6), max_size=1))
def test_a_spins_passing_values_and_a_stray_read_are_no_change(readings, strays):
    samples = [values | {100 + index} if index in strays else values for index, values in enumerate(readings)]
    assert trend(samples, racing=True) == "same"


@given(st.lists(st.booleans(), min_size=4, max_size=7))
def test_a_counter_is_seen_through_garbage_that_recurs(garbage):
    samples = [{count, -1} if has_garbage else {count} for count, has_garbage in enumerate(garbage)]
    assert trend(samples, racing=True) == "onward"
