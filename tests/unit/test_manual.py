"""The pages agree with the code and with each other."""

import re

import pytest

from hangdoctor.knowledge.catalog import remedies
from tests.support.harness import ROOT
from tests.support.manual import PAGES, README, blocks


def test_ci_runs_the_readmes_test_command():
    assert blocks(README, "sh")[-1].strip().rpartition("/")[2] in (ROOT / ".ci/run").read_text().splitlines()


def test_every_cause_is_in_the_manual():
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/causes.md").read_text())) == remedies().keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower(), anchor
