"""The pages agree with the code and with each other."""

import re

import pytest

from hangdoctor.knowledge.catalog import remedies
from hangdoctor.knowledge.rows import LogRow, RoleRow, WaitRow
from hangdoctor.knowledge.rules import parse_rules
from tests.conftest import TIERS
from tests.support.harness import ROOT
from tests.support.manual import PAGES, README, blocks


def test_ci_runs_the_readmes_test_command():
    assert f"\n{blocks(README, 'sh')[-1].strip()} || failed" in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_has_a_documented_command_and_ci_runs_it(tier):
    command = re.search(rf"pytest (-n \d )?-m {tier}", (ROOT / "CONTRIBUTING.md").read_text())[0]
    assert tier == "gpu" or command in (ROOT / ".ci/run").read_text()


def test_the_example_of_rules_is_valid():
    (example,) = blocks((ROOT / "docs/rules.md").read_text(), "toml")
    rules = parse_rules(example, "docs/rules.md")
    assert [row.name for row in (*rules.wait, *rules.role, *rules.log)] == re.findall(r'name = "(.*)"', example)


@pytest.mark.parametrize("row", [WaitRow, RoleRow, LogRow])
def test_every_key_of_a_rule_row_is_in_the_manual(row):
    assert [key for key in row.__struct_fields__ if f"`{key}`" not in (ROOT / "docs/rules.md").read_text()] == []


def test_every_cause_is_in_the_manual():
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/causes.md").read_text())) == remedies().keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower(), anchor
