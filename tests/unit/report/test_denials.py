"""What is said of a job that may not be read."""

import pytest

import hangdoctor
from hangdoctor.report.render import screen
from tests.support import recordings
from tests.unit import changes


@pytest.mark.parametrize("own_user", [True, False])
@pytest.mark.parametrize("name", ["locks.two_locks", "gpus.endless_kernel", "training.barrier_on_one_of_two"])
def test_it_is_a_gap_with_its_remedy(name, own_user):
    [capture] = changes.denied(own_user)(recordings.load(name))
    said = screen.plain(screen.report(hangdoctor.diagnose(capture), capture, 300))
    assert said.startswith("UNKNOWN") and "no permission to read the stacks" in said.partition("\n")[0]
    assert "run it as root" in said and "Read 0 of" in said and "--window" not in said
