"""A capture's equal parts are decoded once, and the result is what plain decoding gives."""

import msgspec
import pytest

from hangdoctor.bundle import archive
from hangdoctor.errors import InputError
from hangdoctor.model import Capture
from tests.unit.recorded_jobs import call, done, ranks

ONE_DIFFERS = ranks([done(4), call(5)], [done(4), call(5)], [done(4), call(5, shape=(9,))])


def test_equal_calls_are_one_object_and_others_stay_apart():
    data = msgspec.json.encode(ONE_DIFFERS)
    capture = archive.decode_capture("capture.json", data)
    assert capture == msgspec.json.decode(data, type=Capture)
    first, second, odd = (record.entries for record in capture.snapshots[0].flight_records)
    assert first[0] is second[0] is odd[0]
    assert odd[1] != first[1]


@pytest.mark.parametrize("field", ["sequence", "function", "state"])
def test_damage_inside_a_shared_part_is_reported_with_its_place(field):
    data = msgspec.json.encode(ONE_DIFFERS).replace(f'"{field}":'.encode(), f'"{field}":[],"was":'.encode())
    with pytest.raises(InputError, match=rf"\$\.snapshots\[0\]\..*{field}"):
        archive.decode_capture("capture.json", data)


def test_a_key_of_a_later_release_is_passed_over():
    data = msgspec.json.encode(ONE_DIFFERS)
    later = data.replace(b'"entries":', b'"novelty":1,"entries":')
    assert later != data
    assert archive.decode_capture("later", later) == archive.decode_capture("today", data)
