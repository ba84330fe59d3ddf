"""What must hold for every capture, tried on all recordings and sample bundles that a change really changes."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from tests.support import recordings
from tests.support.thorough import IS_THOROUGH
from tests.unit import changes
from tests.unit.analysis.known_breaches import KNOWN

CAPTURES = [*recordings.names(), *recordings.sample_names()]
# Outside CI a property is tried on a fixed sample of so many captures, which keeps tests/unit quick.
QUICK_CASES = 4
CONFIDENCE = ["low", "medium", "high"]
GONE = ("rank_exited", "child_died", "zombie", "lock_abandoned")


def changes_nothing(capture, before, after):
    return [f"{key} was {before[key]} and is {after[key]}" for key in before if before[key] != after[key]]


def renumbers_the_culprit(capture, before, after):
    culprit = before["culprit"] | {"rank": changes.next_rank(capture, before["culprit"]["rank"])}
    return changes_nothing(capture, before | {"culprit": culprit}, after)


def claims_no_more(capture, before, after):
    # An ending that was seen stays a fact, and may come to the fore when what outranked it is dropped.
    some_ended = any(each.exit or each.ended_children for host in capture.snapshots for each in host.processes)
    claims = {
        "more confident": CONFIDENCE.index(after["confidence"]) > CONFIDENCE.index(before["confidence"]),
        "proven": after["proven"] and not before["proven"],
        "gone": after["cause"] in GONE and after["cause"] != before["cause"] and not some_ended,
    }
    was, now = ("{state}, {cause}, {confidence}".format(**each) for each in (before, after))
    return [f"{claim}: was {was} and is {now}" for claim, is_made in claims.items() if is_made]


def makes_no_hang(capture, before, after):
    is_made = after["state"] == "hung" != before["state"]
    return [f"hung, with {after['cause']}; it was {before['state']}"] if is_made else []


def is_not_hung(capture, before, after):
    """But for what shows without the right to trace: a stop, a death, a zombie, and a driver that does not answer."""
    needs_no_rights = (
        after["cause"] in ("stopped", "rank_exited", "zombie", "driver_stall") and before["state"] == "hung"
    )
    is_claimed = after["state"] == "hung" and not needs_no_rights
    return [f"hung, with {after['cause']}"] * is_claimed + ["proven"] * after["proven"]


def without_any_sign_of_its_loops(capture):
    (bare,) = changes.samples_without(frame_states=None, written_bytes=None)(capture)
    return changes.snapshots_without(sources=())(bare)


class Property(NamedTuple):
    change: Callable
    breaches: Callable
    fewest: int
    """Of the captures that the change must change, so that the property cannot come to test nothing."""


PROPERTIES = {
    "ranks renumbered": Property(changes.renumbered, renumbers_the_culprit, 22),
    "input reversed": Property(changes.reversed_input, changes_nothing, 190),
    "idle Python thread": Property(changes.with_an_idle_thread(python=True), changes_nothing, 190),
    "idle native thread": Property(changes.with_an_idle_thread(python=False), changes_nothing, 190),
    "stack under other names": Property(changes.torn(changes.under_other_names), changes_nothing, 30),
    "stack cut short": Property(changes.torn(changes.cut_short), changes_nothing, 30),
    "renamed as helpers": Property(changes.renamed("report_heartbeat", "tqdm_monitor"), makes_no_hang, 300),
    "renamed as workers": Property(changes.renamed("produce", "worker"), makes_no_hang, 300),
    "no frame states": Property(changes.samples_without(frame_states=None), claims_no_more, 150),
    "no values": Property(changes.samples_without(values=()), claims_no_more, 190),
    "no locks": Property(changes.samples_without(lock=None), claims_no_more, 55),
    "no Python stacks": Property(changes.samples_without(stack=None), claims_no_more, 165),
    "no native stacks": Property(changes.samples_without(native=None), claims_no_more, 190),
    "no system calls": Property(changes.samples_without(call=None), claims_no_more, 150),
    "no time asleep": Property(changes.samples_without(asleep_s=None), claims_no_more, 150),
    "nothing read of a loop": Property(without_any_sign_of_its_loops, makes_no_hang, 190),
    "no source": Property(changes.snapshots_without(sources=()), claims_no_more, 190),
    "no logs": Property(changes.snapshots_without(logs=()), claims_no_more, 18),
    "no driver": Property(changes.snapshots_without(driver=None), claims_no_more, 190),
    "no flight records": Property(changes.snapshots_without(flight_records=()), claims_no_more, 1),
    "a host missing": Property(changes.without_a_host, claims_no_more, 1),
    "a process unread": Property(changes.with_a_process_unread, claims_no_more, 180),
    "denied to its own user": Property(changes.denied(own_user=True), is_not_hung, 300),
    "denied to another user": Property(changes.denied(own_user=False), is_not_hung, 300),
    "under gVisor": Property(changes.as_under_gvisor, claims_no_more, 300),
}

KNOWN_CASES = {(title, name): reason for title, reason, names in KNOWN for name in names}


@functools.cache
def at_any_age(name):
    """A capture and its verdict. The samples' stalls are seconds old, and would otherwise say little."""
    capture = replace(recordings.load(name), timeout_s=0)
    return capture, recordings.gist(capture)


def changed(title, name):
    capture, _ = at_any_age(name)
    return [each for each in PROPERTIES[title].change(capture) if each != capture]


def breaches(name, versions, checks):
    capture, before = at_any_age(name)
    found = (check(capture, before, after) for after in map(recordings.gist, versions) for check in checks)
    return [f"{name}: {text}" for texts in found for text in texts]


@pytest.mark.parametrize("title", PROPERTIES)
def test_property(title):
    shuffled = random.Random(title).sample(CAPTURES, len(CAPTURES))
    changeable = ((name, versions) for name in shuffled if (versions := changed(title, name)))
    cases = list(itertools.islice(changeable, None if IS_THOROUGH else QUICK_CASES))
    assert len(cases) >= (PROPERTIES[title].fewest if IS_THOROUGH else 1)
    broken = []
    for name, versions in cases:
        # No known breach excuses a hang.
        checks = {makes_no_hang} if (title, name) in KNOWN_CASES else {makes_no_hang, PROPERTIES[title].breaches}
        broken += breaches(name, versions, checks)
    assert not broken, "\n".join(["", *broken])


@pytest.mark.parametrize(
    ("title", "name"),
    [
        pytest.param(*case, marks=pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
        for case, reason in KNOWN_CASES.items()
    ],
)
def test_known_breach(title, name):
    assert not breaches(name, changed(title, name), [PROPERTIES[title].breaches])
