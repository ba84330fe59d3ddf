"""What a bundle keeps of the addresses of a communicator's ranks."""

from collections import Counter

import pytest

from hangdoctor.model import CAPTURE_FORMAT, Capture, Machine, MemberAddress, Process, Snapshot
from hangdoctor.redact.aliases import anonymized
from tests.support.posting import posted

OWN = "203.0.113.5"


def capture_with(address):
    members = tuple(MemberAddress(name, address, ((0, 8, 1),)) for name in ("ab", "cd"))
    snapshot = Snapshot("node1", machine=Machine(addresses=(OWN,)), processes=(Process(1),), member_addresses=members)
    return Capture(CAPTURE_FORMAT, (snapshot,))


def address_in(capture):
    (address,) = {member.address for member in capture.snapshots[0].member_addresses}
    return address


@pytest.mark.parametrize("address", ["10.0.3.7", "fd00:12::7", OWN])
def test_a_private_address_stays_and_so_does_that_of_a_host_that_was_read(address):
    assert address_in(posted(capture_with(address))) == address


@pytest.mark.parametrize("address", ["203.0.113.77", "2001:db8::77"])
def test_a_public_address_that_the_verdict_does_not_name_is_left_out(address):
    assert address_in(posted(capture_with(address))).startswith("_cut")


@pytest.mark.parametrize("address", ["10.0.3.7", "fd00:12::7", "2001:db8::77", OWN])
def test_anonymize_gives_every_address_an_alias(address):
    assert address_in(anonymized(capture_with(address), Counter(), frozenset())).startswith("198.18.")
