import os
import re
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support import secrets

settings.register_profile(
    "seeded", max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
# A tenth of the examples keeps tests/unit quick enough to run after every edit. CI tries them all.
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=10)
settings.load_profile("seeded" if os.environ.get("CI") else "quick")

# It boots an emulated machine and takes minutes, so it runs only when it is named: pytest tests/arm64
collect_ignore = ["arm64"]

# A test is in the last tier that any of its needs names, and in the README's quick run if it has none.
TIERS = ("slow", "frameworks", "rigs", "cgroup_v1", "gpu")
# A live test takes over a second of CPU, so the quick run has one in so many of its cases, and `slow` has the rest.
_QUICK_SHARE = 4
_NEEDS_OF_FIXTURES = {"torch_standin": "frameworks"}


def _tier(item):
    tiers = [mark.kwargs["tier"] for mark in item.iter_markers("needs")]
    tiers += [tier for fixture, tier in _NEEDS_OF_FIXTURES.items() if fixture in item.fixturenames]
    return max(tiers, key=TIERS.index, default=None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark each test with its tier. With no -m, run the quick tier; or, of files that are named, all but `gpu`."""
    cases = Counter()
    for item in items:
        tier = _tier(item)
        if tier is None and item.path.parent.name == "live":
            tier = "slow" if cases[item.function] % _QUICK_SHARE else None
            cases[item.function] += 1
        if tier:
            item.add_marker(tier)
    if not config.option.markexpr:
        left_out = ["gpu"] if config.args_source == pytest.Config.ArgsSource.ARGS else TIERS
        config.option.markexpr = f"not ({' or '.join(left_out)})"


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if mark.kwargs["lacks"]:
            pytest.skip(f"needs {mark.kwargs['lacks']}")


def _is_excused(report):
    """Return whether a skip is an expected failure, or is for something that .ci/run has said it cannot install."""
    may_lack = os.environ.get("TEST_MAY_LACK")
    return hasattr(report, "wasxfail") or bool(may_lack and re.search(may_lack, report.longrepr[-1]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if os.environ.get("CI") and report.skipped and not _is_excused(report):
        report.outcome, report.longrepr = "failed", f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def the_same_made_up_secrets():
    """Whichever tests have run before it in its process."""
    secrets.chance.seed(8)
