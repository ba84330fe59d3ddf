"""`check` passes nothing that its trial did not reach."""

import pytest

from hangdoctor.model import Driver, Gap, Snapshot
from hangdoctor.observe import preflight

TRIED = ("py-spy", "ptrace", "Python stacks", "memory", "native stacks", "NVML")


@pytest.mark.parametrize(
    "gap",
    [
        Gap("stalled", "starting a probe", "it did not return, and was abandoned"),
        Gap("skipped", "further probes", "the deadline came first", remedy="give a longer --deadline"),
    ],
)
def test_a_trial_that_never_began(gap, monkeypatch):
    monkeypatch.setattr(preflight.pyspy, "find_py_spy", lambda: "/bin/py-spy")
    checks = {check.name: check for check in preflight.checks_of(Snapshot(driver=Driver(), gaps=(gap,)))}
    assert not any(checks[name].passed or checks[name].remedy for name in TRIED)
    assert gap.why in checks["py-spy"].detail and "None" not in checks["NVML"].detail
