"""py-spy's own output is read without the repairs for pasted text, and to the same capture."""

import pytest

from hangdoctor.formats.stacks.clean_dumps import read_clean_dumps
from hangdoctor.importers import reading
from hangdoctor.importers.paste import capture_of
from hangdoctor.knowledge.rules import load_rules
from tests.support.pastes import IN_A_READ, IN_ALL_REDUCE, py_spy

DUMP = py_spy(7100, *IN_ALL_REDUCE)
CLEAN = {
    "one dump": DUMP,
    "two moments": DUMP + py_spy(7100, *IN_A_READ),
    "a child": DUMP + "\n" + py_spy(7101, *IN_A_READ).replace("\n\n", "\nParent Process 7100\n\n"),
    "threads alone": DUMP.partition("\n\n")[2] * 2,
    "a further thread": DUMP + 'Thread 0x7F3A (idle): "Thread-1 (run)"\n    wait (threading.py:324)\n',
    "native frames": py_spy(7100, "cudaStreamSynchronize (libcudart.so.12)", *IN_A_READ),
    "too many frames": py_spy(7100, *IN_A_READ * 600),
    "CRLF": DUMP.replace("\n", "\r\n"),
}
NOT_CLEAN = {
    "no thread": DUMP.partition("\n\n")[0] + "\n",
    "a log line": DUMP + "step 7\n",
    "a comment": DUMP.replace(":31)", ":31)  <- here"),
    "variables": DUMP + "        Locals:\n            step: 4\n",
    "HTML": DUMP.replace("-u", "&quot;-u&quot;"),
}


def captured(text):
    return capture_of([reading.read("rank3.txt", text.encode(), load_rules())])


@pytest.mark.parametrize("name", CLEAN)
def test_clean_dumps_need_no_repair(monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.delattr(reading, "pasted_lines")
        unrepaired = captured(CLEAN[name])
    monkeypatch.setattr(reading, "read_clean_dumps", lambda text: [])
    assert unrepaired == captured(CLEAN[name])


@pytest.mark.parametrize("name", NOT_CLEAN)
def test_any_other_text_is_left_to_the_repairs(name):
    assert read_clean_dumps(NOT_CLEAN[name]) == []
