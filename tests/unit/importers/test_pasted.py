"""Pasted text: each format, and each way of mangling it."""

import contextlib
import functools
import html
import json
import re
import zipfile

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hangdoctor
from tests.support.pastes import REPORTS, gist


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


INNER = {
    "lost indentation": lambda text: re.sub(r"(?m)^ +", "", text),
    "tabs": lambda text: re.sub(r"(?m)^ +", "\t", text),
    "hard spaces": lambda text: text.replace("  ", "\xa0 "),
    "curly quotes": lambda text: re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text),
    "colours": lambda text: re.sub(r"(?m)^(.+)$", "\x1b[1;32m\\1\x1b[0m", text),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "table on one line": lambda text: text.replace("\n", " ") if "NVIDIA-SMI" in text else text,
}
PREFIXES = {
    "ISO time": prefixed("2025-03-14T09:26:53.589793238Z "),
    "bracketed time": prefixed("[2025-03-14 09:26:53,589] "),
    "kubectl": prefixed("[pod/trainer-0/main] "),
    "CRI": prefixed("2025-03-14T09:26:53.58Z stderr F "),
    "compose": prefixed("trainer-1  | "),
}
OUTER = {
    "quoted": prefixed("> "),
    "fenced": lambda text: f"It hangs. Any idea?\n\n```text\n{text}```\nThanks!\n",
    "HTML": lambda text: f"<pre>{html.escape(text)}</pre>",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


def diagnosed(folder, files):
    for old in folder.iterdir():
        old.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return gist(msgspec.to_builtins(hangdoctor.diagnose(hangdoctor.load(folder))))


@functools.cache
def as_written(folder, name):
    return diagnosed(folder, REPORTS[name][0])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("pastes")


@pytest.mark.parametrize("name", REPORTS)
def test_each_format(scratch, tmp_path, save_in_process, name):
    files, expected = REPORTS[name]
    found = diagnosed(scratch, files)
    assert expected.items() <= found.items() and found["confidence"] != "high", found
    bundle = hangdoctor.save(hangdoctor.load(scratch), tmp_path)
    assert gist(msgspec.to_builtins(hangdoctor.diagnose(hangdoctor.load(bundle)))) == found


@pytest.mark.parametrize("name", REPORTS)
@settings(max_examples=settings().max_examples * 6 // 10)
@given(
    inner=st.lists(st.sampled_from(list(INNER)), max_size=2, unique=True),
    prefix=st.lists(st.sampled_from(list(PREFIXES)), max_size=1),
    outer=st.lists(st.sampled_from(list(OUTER)), max_size=2, unique=True),
    encoding=st.sampled_from(ENCODINGS),
)
def test_no_paste_form_changes_a_verdict(scratch, name, inner, prefix, outer, encoding):
    def mangled(text):
        for form in (*inner, *prefix, *outer):
            text = (INNER | PREFIXES | OUTER)[form](text)
        return text.encode(encoding)

    files = REPORTS[name][0]
    found = diagnosed(scratch, {file: mangled(text) for file, text in files.items()})
    expected = as_written(scratch, name)
    # The sender's words below a stall are later text like any other.
    if "fenced" in outer and (expected["state"], found["state"]) == ("hung", "unknown"):
        expected = expected | {"state": "unknown", "confidence": "low"}
    assert found == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("name", ["py-spy", "Ctrl-C"])
def test_files_as_windows_saves_them(tmp_path, name, encoding):
    def loaded(save):
        for file, text in REPORTS[name][0].items():
            (tmp_path / file).write_bytes(save(text.replace("train", "tr\xe4in")))
        return hangdoctor.load(tmp_path)

    assert loaded(lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == loaded(str.encode)


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank{}]: ",
        "[default{}]:",
        "{}: ",
        "[1,{}]<stderr>:",
        "(RayTrainWorker rank={} pid=9) ",
        "\x1b[36m(Worker_TP{} pid=9)\x1b[0m ",
    ],
)
@pytest.mark.parametrize("name", ["py-spy", "py-spy, different calls"])
def test_ranks_come_from_prefixes_in_one_interleaved_log(scratch, name, prefix):
    files = REPORTS[name][0]
    lines = [
        (at, prefix.format(rank) + line)
        for rank, text in enumerate(files.values())
        for at, line in enumerate(text.splitlines())
    ]
    assert diagnosed(scratch, {"log": "\n".join(line for _, line in sorted(lines))}) == diagnosed(scratch, files)


@pytest.mark.parametrize("width", [64, 72, 80])
@pytest.mark.parametrize("name", ["pystack", "Ctrl-C"])
def test_frames_that_a_terminal_has_wrapped(scratch, name, width):
    files = REPORTS[name][0]
    wrapped = {file: re.sub(rf"(.{{{width}}})(?=.)", "\\1\n", text) for file, text in files.items()}
    assert wrapped != files and diagnosed(scratch, wrapped) == diagnosed(scratch, files)


LINES = [line for files, _ in REPORTS.values() for text in files.values() for line in text.splitlines()]
PIECES = st.one_of(
    st.sampled_from(LINES),
    st.builds(
        lambda line, cut, other: line[:cut] + other, st.sampled_from(LINES), st.integers(0, 90), st.text(max_size=6)
    ),
    st.builds(
        lambda line, digits: re.sub(r"\d+", digits, line),
        st.sampled_from(LINES),
        st.sampled_from(["0", "9" * 7, "9" * 40, "-1", "²", "٣", ""]),
    ),
)


@settings(max_examples=settings().max_examples * 4)
@given(st.one_of(st.lists(PIECES, max_size=25).map(lambda lines: "\n".join(lines).encode()), st.binary(max_size=200)))
def test_the_parsers_never_crash(scratch, save_in_process, data):
    with contextlib.suppress(hangdoctor.HangdoctorError):
        assert diagnosed(scratch, {"rank1.txt": data})["confidence"] != "high"
        assert zipfile.is_zipfile(hangdoctor.save(hangdoctor.load(scratch), scratch, anonymize=True))


@pytest.mark.parametrize("name", ["\u201cmain\u201d", "&quot;main&quot;", "a.py:1 b.py:2 Thread 3 (idle)"])
def test_json_is_read_whatever_its_strings_hold(tmp_path, name):
    frames = [{"name": "wait", "filename": "/job/train.py", "line": 7}]
    dump = json.dumps([{"thread_id": 1, "pid": 9, "thread_name": name, "frames": frames}], ensure_ascii=False)
    (tmp_path / "dump.json").write_text(dump, encoding="utf-8")
    assert hangdoctor.load(tmp_path).snapshots[0].processes[0].threads[0].name == name
