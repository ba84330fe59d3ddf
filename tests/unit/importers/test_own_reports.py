"""hangdoctor's own output, given back to it, has the bundle's verdict or asks for the bundle."""

import zipfile

import msgspec
import pytest

import hangdoctor
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.report.render import markdown, page, screen, shared_lines, stacks
from tests.support import recordings
from tests.support.pastes import REPORTS
from tests.support.thorough import sampled

KEYS = (*recordings.CONTRACT, "stalled_s")


def verdict_on(folder, text, name="pasted.txt"):
    (folder / name).write_text(text, "utf-8")
    return hangdoctor.diagnose(hangdoctor.load(folder / name))


def keys(verdict):
    return {key: getattr(verdict, key) for key in KEYS}


def assert_asks_for_the_bundle(verdict):
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == ("unknown", "unknown", None)
    assert "own report" in verdict.summary and "bundle" in verdict.advice[0].text


@pytest.mark.parametrize("name", sampled([*recordings.sample_names(), *recordings.names()[::3]], 12))
def test_each_output_of_each_capture(tmp_path, name):
    diagnosis = Diagnosis(capture := recordings.load(name))
    verdict, groups = diagnosis.verdict, diagnosis.stack_groups
    for text in (markdown.markdown(verdict, capture, groups), shared_lines.as_json(verdict)):
        assert keys(verdict_on(tmp_path, text)) == keys(verdict)
    grouped = screen.plain(stacks.stack_lines(groups))
    shown = screen.plain(screen.report(verdict, capture, 80))
    for text in (shown, f"{shown}\n{grouped}", page.page(verdict, capture, groups)):
        assert_asks_for_the_bundle(verdict_on(tmp_path, text))
    if any(group.python or group.native for group in groups):
        assert_asks_for_the_bundle(verdict_on(tmp_path, grouped))


@pytest.mark.parametrize("name", sampled(recordings.sample_names(), 4))
def test_the_reports_in_released_bundles(tmp_path, name):
    with zipfile.ZipFile(recordings.SAMPLES / name) as bundle:
        report, then = bundle.read("report.md").decode(), bundle.read("verdict.json").decode()
    said, found = msgspec.json.decode(then, type=hangdoctor.Verdict), verdict_on(tmp_path, report)
    if '"state":' in report:
        assert keys(found) == keys(said)
    else:
        assert_asks_for_the_bundle(found)
    assert keys(verdict_on(tmp_path, then)) == keys(said)


@pytest.fixture
def straggler():
    diagnosis = Diagnosis(recordings.load("standin-nccl-one-rank-validates.zip"))
    return diagnosis.verdict, markdown.markdown(diagnosis.verdict, diagnosis.capture, diagnosis.stack_groups)


@pytest.mark.parametrize(
    "pasted",
    [
        lambda text: "It hangs.\n" * 60 + text + "\nThanks!\n",
        lambda text: "".join(f"> {line}\n" for line in text.splitlines()),
        lambda text: text.replace("\n", "\r\n"),
    ],
    ids=["in an issue", "quoted", "CRLF"],
)
def test_a_report_as_it_is_pasted(tmp_path, straggler, pasted):
    verdict, report = straggler
    assert keys(verdict_on(tmp_path, pasted(report))) == keys(verdict)


def test_a_bundle_that_is_made_from_a_report(tmp_path, straggler, save_in_process):
    verdict, report = straggler
    (tmp_path / "report.md").write_text(report, "utf-8")
    bundle = hangdoctor.save(hangdoctor.load(tmp_path / "report.md"), tmp_path)
    assert keys(hangdoctor.diagnose(hangdoctor.load(bundle))) == keys(verdict)


def test_stacks_come_before_a_report_beside_them(tmp_path, straggler):
    for name, text in (REPORTS["py-spy"][0] | {"report.md": straggler[1]}).items():
        (tmp_path / name).write_text(text, "utf-8")
    capture = hangdoctor.load(tmp_path)
    assert hangdoctor.diagnose(capture).cause == "socket_wait"
    assert [given.name for given in capture.inputs if given.skipped] == ["report.md"]


@pytest.mark.parametrize(
    ("title", "keys"),
    [("ENDED", {"ended": True, "cause": "rank_exited"}), ("NOT A FAULT", {"cause": "gpu_context"})],
)
def test_the_other_headlines_of_an_unknown_state(tmp_path, straggler, title, keys):
    verdict = msgspec.structs.replace(straggler[0], state="unknown", **keys)
    shown = screen.plain(screen.report(verdict, recordings.load("standin-nccl-one-rank-validates.zip"), 80))
    assert shown.startswith(title)
    assert_asks_for_the_bundle(verdict_on(tmp_path, shown))


def test_a_log_comes_before_a_screen_beside_it(tmp_path, straggler):
    shown = screen.plain(screen.report(straggler[0], recordings.load("standin-nccl-one-rank-validates.zip"), 80))
    (tmp_path / "screen.txt").write_text(shown, "utf-8")
    (tmp_path / "job.log").write_text("OSError: [Errno 37] No locks available\n")
    capture = hangdoctor.load(tmp_path)
    assert "No locks available" in hangdoctor.diagnose(capture).summary
    assert [file.name for file in capture.inputs if file.skipped] == ["screen.txt"]


def test_a_verdict_whose_keys_were_sorted(tmp_path, straggler):
    text = msgspec.json.format(msgspec.json.encode(straggler[0], order="sorted")).decode()
    assert keys(verdict_on(tmp_path, text)) == keys(straggler[0])
