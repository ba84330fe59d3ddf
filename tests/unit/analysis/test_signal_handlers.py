"""A handler may feed the user's own loop, but explains no wait in code that a framework has called."""

import pytest
from msgspec.structs import replace

from hangdoctor.model import Frame
from tests.support import recordings
from tests.unit.analysis.test_both_ends import gist


@pytest.mark.parametrize(("package", "state"), [("click", "unknown"), ("hydra", "unknown"), ("lightning", "hung")])
def test_a_framework_that_calls_the_waiter_has_handlers_of_its_own(package, state):
    capture = replace(recordings.load("called_back.a_handler_feeds_the_queue"), timeout_s=0)
    (host,) = capture.snapshots
    caller = Frame("run", f"/opt/venv/lib/python3.11/site-packages/{package}/core.py", 1)
    stacks = tuple((*stack, caller) if stack[-1].function == "<module>" else stack for stack in host.stacks)
    assert gist(replace(capture, snapshots=(replace(host, stacks=stacks),)))[0] == state
