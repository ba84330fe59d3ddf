"""A long timeout is the job's own pause if its loop then goes on with other work, and otherwise only an error path."""

import pytest

from hangdoctor.model import SystemCall
from tests.unit.analysis.test_both_ends import gist
from tests.unit.analysis.test_quiet_jobs import at_its_line

GET = "while True:\n try:\n  item = items.get(timeout=900)  # here\n except Empty:\n  {handler}\n run(item)"
GOES_ON = {
    "works in the handler": GET.format(handler="evaluate(); continue"),
    "works after the handler": GET.format(handler="item = None"),
    "works before the wait": GET.format(handler="continue").replace(" try:", " evaluate()\n try:"),
    "under a lock": "while True:\n evaluate()\n with changed:\n  changed.wait(900)  # here",
    "until it is told": "while not commands.poll(900):  # here\n evaluate()",
    "unless there is input": "while True:\n if select([fd], [], [], 900)[0]:  # here\n  break\n evaluate()",
    "if there is none": "while True:\n if not commands.poll(900):  # here\n  evaluate()",
}
ONLY_WAITS_OR_FAILS = {
    "no loop": "try:\n items.get(timeout=900)  # here\nexcept Empty:\n evaluate()",
    "not caught": "while True:\n run(items.get(timeout=900))  # here\n evaluate()",
    "raises": GET.format(handler="raise RuntimeError(describe())"),
    "waits again": GET.format(handler="continue"),
    "logs and waits again": GET.format(handler="log.warning('nothing yet'); continue"),
    "raises if there is none": "while True:\n if not results.poll(900):  # here\n  raise Late\n run(results.recv())",
    "works only on input": "while True:\n if results.poll(900):  # here\n  run(results.recv())",
    "ends if there is none": "while results.poll(900):  # here\n run(results.recv())",
    "awaits a condition": "while not items:\n changed.wait(900)  # here",
}


def state_of(source, left_s=800):
    call = SystemCall("futex", timed=True, expires_s=left_s)
    return gist(at_its_line(source, "get queue.py", "wait threading.py", call=call))[0]


@pytest.mark.parametrize("name", GOES_ON)
def test_a_loop_that_goes_on_at_its_timeout_is_not_hung(name):
    assert state_of(GOES_ON[name]) == "unknown"


@pytest.mark.parametrize("name", ONLY_WAITS_OR_FAILS)
def test_any_other_long_timeout_is_an_error_path(name):
    assert state_of(ONLY_WAITS_OR_FAILS[name]) == "hung"


def test_a_timeout_of_over_a_day_sets_no_pace():
    assert state_of(GOES_ON["works in the handler"], left_s=200_000) == "hung"
