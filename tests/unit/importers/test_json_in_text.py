"""JSON that was copied from a terminal, with the prompt and the command around it."""

import json

import pytest

from tests.support import logs

FRAMES = [
    {"name": "recv_into", "filename": "socket.py", "line": 7},
    {"name": "<module>", "filename": "a]}.py", "line": 3},
]
PY_SPY = [{"pid": 71, "thread_id": 1, "thread_name": "MainThread", "frames": FRAMES}]
RANKS = [{"rank": rank, "collective_counts": {"AllReduce": 9 - rank // 2}} for rank in range(3)]
RAS = {"nccl_version": "2.28.7", "communicators": [{"hash": "0xab", "size": 3, "ranks": RANKS}]}
DUMP = {"entries": [{"profiling_name": "nccl:all_reduce", "collective_seq_id": 5}], "pg_config": {}, "version": "2.10"}
AROUND = [
    "$ py-spy dump --json --pid 71\n{}\n",
    "(venv) [ann@gpu01 ~]$ sudo tool\n[sudo] password for ann:\n{}\n(venv) [ann@gpu01 ~]$ ",
    "Here is what I get:\r\n```json\r\n{}\r\n```\r\nAny ideas?",
]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(("document", "form"), [(PY_SPY, "py-spy JSON"), (RAS, "NCCL RAS"), (DUMP, "Flight Recorder")])
def test_it_is_read_as_it_is_by_itself(document, form, around, indent, tmp_path):
    text = json.dumps(document, indent=indent)
    alone, among = (logs.loaded(tmp_path, whole) for whole in (text, around.replace("{}", text)))
    assert form in among.inputs[0].read
    for field in ("processes", "stacks", "ras", "flight_records"):
        assert getattr(among.snapshots[0], field) == getattr(alone.snapshots[0], field)


def test_several_dumps_in_one_session(tmp_path):
    text = "".join(f"$ py-spy dump -j -p {pid}\n{json.dumps([PY_SPY[0] | {'pid': pid}])}\n" for pid in (71, 72))
    assert [process.pid for process in logs.loaded(tmp_path, text).snapshots[0].processes] == [71, 72]
