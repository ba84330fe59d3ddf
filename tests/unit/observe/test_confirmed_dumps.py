"""A dump at the path that all jobs share counts only if something ties it to the job."""

import pytest

from hangdoctor.model import Snapshot
from hangdoctor.observe.collectives.dump_owners import is_any_confirmed, members_of
from tests.unit.observe.test_dumps import MAIN, NOW, STRANGER, dump, in_memory, rank


@pytest.mark.parametrize(
    ("record", "memory", "requested", "is_confirmed"),
    [
        (dump(0), (), (), False),
        (dump(3, thread=STRANGER), (), (), False),
        (dump(0, thread=MAIN), (), (), True),
        (dump(0), in_memory(), (), True),
        (dump(0), (), (dump(0).source,), True),
    ],
    ids=["only alike", "another host's thread", "its thread", "its memory", "it was asked for"],
)
def test_what_ties_a_dump_to_the_job(record, memory, requested, is_confirmed):
    members = members_of(Snapshot(started_at=NOW, stacks=((),), flight_records=memory), [rank(0), rank(1)])
    assert is_any_confirmed([record], members, requested) == is_confirmed
