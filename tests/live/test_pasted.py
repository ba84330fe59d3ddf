"""`analyze` through the real command. tests/unit/importers has every format and every kind of bad input."""

import gzip
from pathlib import Path

import pytest

from tests.support import needs, scenarios
from tests.support.harness import HANGDOCTOR
from tests.support.pastes import IN_ALL_REDUCE, REPORTS, gist, py_spy, zipped

SWELLING = {
    "zip": lambda: zipped({"manifest.json": [b'{"format": 1}'], "capture.json": [b" " * 2**20] * 800}),
    "gzip": lambda: gzip.compress(b" " * 2**24) * 200,
}


@pytest.mark.parametrize("name", ["py-spy", "py-spy, three dumps that move", "NCCL timeouts"])
def test_a_paste_and_its_bundle(desk, name):
    files, expected = REPORTS[name]
    for file, text in files.items():
        (desk.folder / file).write_text(text)
    verdict = desk.verdict("analyze", *files, "-o", "b.zip")
    assert expected.items() <= gist(verdict).items() and verdict["confidence"] != "high", verdict
    assert gist(desk.verdict("analyze", "b.zip")) == gist(verdict)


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
    assert "as py-spy" in report and "photo.png (it is binary)" in report and "other ranks' dumps" in report


@pytest.mark.parametrize(
    ("path", "says"), [("blank.txt", "empty"), ("missing.txt", "No such file"), ("/dev/zero", "larger than")]
)
def test_input_that_cannot_be_read(desk, path, says):
    (desk.folder / "blank.txt").write_text("\n")
    done = desk.run("analyze", path, "--json")
    assert (done.returncode, done.stdout) == (1, "") and says in done.stderr and Path(path).name in done.stderr


@pytest.mark.parametrize("name", SWELLING)
@needs.time
def test_input_that_swells_past_the_real_limits(desk, name):
    (desk.folder / "given").write_bytes(SWELLING[name]())
    done = desk.run("analyze", "given", "--json")
    assert (done.returncode, done.stdout) == (1, "") and "larger than" in done.stderr and "given" in done.stderr


def test_a_log_with_no_known_line_is_not_refused(desk):
    done = desk.run("analyze", "-", input="reading the index\nopening shard 12\n")
    assert done.returncode == 5 and "`opening shard 12`" in done.stdout
