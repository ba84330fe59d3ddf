"""`analyze` on pasted text: each format, each way of mangling it, and input that is no report at all."""

import contextlib
import gzip
import html
import io
import json
import re
import zipfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hangdoctor
from tests.support import scenarios
from tests.support.harness import HANGDOCTOR, ROOT
from tests.support.pastes import IN_ALL_REDUCE, REPORTS, py_spy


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
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


def gist(verdict):
    return {key: verdict[key] for key in ("state", "waits_in", "cause", "confidence")} | {
        key: verdict["culprit"][key] for key in ("rank", "line", "function")
    }


def diagnosed(folder, files):
    for old in folder.iterdir():
        old.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return gist(msgspec.to_builtins(hangdoctor.diagnose(hangdoctor.load(folder))))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("pastes")


@pytest.mark.parametrize("name", REPORTS)
def test_each_format(desk, name):
    files, expected = REPORTS[name]
    for file, text in files.items():
        (desk.folder / file).write_text(text)
    verdict = desk.verdict("analyze", *files, "-o", "b.zip")
    assert expected.items() <= gist(verdict).items() and verdict["confidence"] != "high", verdict
    assert gist(desk.verdict("analyze", "b.zip")) == gist(verdict)


@pytest.mark.parametrize("name", REPORTS)
@settings(max_examples=60)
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
    assert diagnosed(scratch, {file: mangled(text) for file, text in files.items()}) == diagnosed(scratch, files)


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


@settings(max_examples=400)
@given(st.one_of(st.lists(PIECES, max_size=25).map(lambda lines: "\n".join(lines).encode()), st.binary(max_size=200)))
def test_the_parsers_never_crash(scratch, data):
    with contextlib.suppress(hangdoctor.HangdoctorError):
        assert diagnosed(scratch, {"rank1.txt": data})["confidence"] != "high"
        assert zipfile.is_zipfile(hangdoctor.save(hangdoctor.load(scratch), scratch, anonymize=True))


@pytest.mark.parametrize("flags", [[], ["--json"], ["--locals"], ["--native"]], ids=str)
def test_what_py_spy_really_prints(lab, flags):
    job = scenarios.start(lab, "threads.exit_waits_for_a_thread")
    lab.start(Path(HANGDOCTOR).with_name("py-spy"), "dump", "--pid", job.pid, *flags, log="dump").wait()
    verdict = lab.verdict("analyze", "-", input=lab.text("dump"))
    assert (verdict["state"], verdict["cause"]) == ("unknown", "exit_blocked")


def test_two_ranks_of_eight_make_nobody_gone(desk):
    for rank in (2, 7):
        (desk.folder / f"rank{rank}.txt").write_text(py_spy(7100 + rank, *IN_ALL_REDUCE))
    (desk.folder / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(32)) * 9)
    report = " ".join(desk.run("analyze", ".").stdout.split())
    assert desk.verdict("analyze", ".")["cause"] == "unknown" and "ranks 0-1,3-6" in report
    assert "as py-spy" in report and "photo.png (it is binary)" in report and "hangdoctor attach PID" in report


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, pieces in members.items():
            with archive.open(name, "w") as member:
                member.writelines(pieces)
    return buffer.getvalue()


def sample():
    return next((ROOT / "sample_dumps").glob("*.zip")).read_bytes()


MANIFEST = {"manifest.json": [b'{"format": 1}']}
BAD = {
    "empty": (lambda: b" \n", "empty"),
    "binary": (lambda: bytes(range(256)) * 9, "binary"),
    "prose": (lambda: b"my job hangs, please help", "no stack"),
    "cut JSON": (lambda: b'[{"thread_id": 1, "frames": [{"na', "cut short"),
    "cut bundle": (lambda: sample()[:2000], "cut short"),
    "cut gzip": (lambda: gzip.compress(b"x" * 999)[:20], "cut short"),
    "another zip": (lambda: zipped({"a.txt": [b"x"]}), "not a bundle"),
    "newer": (lambda: zipped({"manifest.json": [b'{"format": 99}']}), "Upgrade"),
    "wrong types": (
        lambda: zipped(MANIFEST | {"capture.json": [json.dumps({"format": 1, "snapshots": [7]}).encode()]}),
        "damaged",
    ),
    "zip that swells": (lambda: zipped(MANIFEST | {"capture.json": [b" " * 2**20] * 800}), "larger than"),
    "gzip that swells": (lambda: gzip.compress(b" " * 2**24) * 200, "larger than"),
}


@pytest.mark.parametrize("name", BAD)
def test_input_that_cannot_be_read(desk, name):
    make, says = BAD[name]
    (desk.folder / "given").write_bytes(make())
    done = desk.run("analyze", "given", "--json")
    assert (done.returncode, done.stdout) == (1, "") and says in done.stderr and "given" in done.stderr


@pytest.mark.parametrize(
    ("path", "says"), [("missing.txt", "No such file"), ("tmp", "no files"), ("/dev/zero", "larger than")]
)
def test_paths_that_cannot_be_read(desk, path, says):
    done = desk.run("analyze", path)
    assert done.returncode == 1 and says in done.stderr
