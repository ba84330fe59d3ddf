"""Each line of a report reads as plain English, fits the screen, and claims no more than the verdict does."""

import functools
import re
from typing import get_args

import pytest

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job.results import Motion
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.knowledge.catalog import remedies
from hangdoctor.model import Frame
from hangdoctor.report.advice.remedies import ADVICE_BY_ENDING
from hangdoctor.report.render import screen
from hangdoctor.report.render.stacks import native_rows
from hangdoctor.report.wording.places import short_place
from hangdoctor.report.wording.sentences import say, templates
from hangdoctor.report.wording.wait_labels import motion_name, predicate
from tests.support import recordings
from tests.support.pastes import diagnosed_text
from tests.support.recordings import RECORDINGS_TO_TRY

SITE = "/opt/venv/lib/python3.11/site-packages/"
SLIPS = re.compile(
    r"wait(s|ing) in (running|not known|sleep\b|stopped|ended)|(pipe|socket):\[|\bpid (\d+)\b.{0,3}pid \4\b"
    r"|\d{3},\d{3},\d{3}/s| in 0 samples|1 samples|\bNone\b(?![^`]*`)"
)
DIALECT = re.compile(r"\b(owe[sd]?|stands|stood|cold|rounds?|mend|parted|ticking|is taken to|in sight|for good)\b")


@functools.cache
def diagnosis(name):
    return Diagnosis(recordings.load(name))


def shown(name, width=200):
    return screen.plain(screen.report(diagnosis(name).verdict, diagnosis(name).capture, width))


def advice(name, kind):
    return " ".join(line.text for line in diagnosis(name).verdict.advice if line.kind == kind)


def test_no_recordings_sentences_have_a_known_slip():
    for name in RECORDINGS_TO_TRY:
        verdict = diagnosis(name).verdict
        texts = verdict.summary, *(line.text for line in verdict.evidence), *(link.who for link in verdict.chain)
        assert not [text for text in texts if SLIPS.search(text)], name


@pytest.mark.parametrize(
    "name",
    [
        "standin-nccl-one-rank-validates.zip",
        "on-uvicorn-batcher-died.zip",
        "on-ray-actors-call-each-other.zip",
        "on-vllm-worker-is-deadlocked-in-a-stream.zip",
        "training-second-node-is-stuck.zip",
    ],
)
def test_a_report_fits_80_columns_and_loses_no_word(name):
    assert [line for line in shown(name, 80).splitlines() if len(line) > 80] == []
    assert shown(name, 80).split() == shown(name, 400).split()


def test_a_gpus_readings_do_not_pass_for_part_of_a_wrapped_source_line():
    lines = [line.strip() for line in shown("standin-gpu-endless-kernel.zip", 80).splitlines()]
    assert lines[lines.index("cuda.cuStreamSynchronize(None)  # here") + 1] == "GPU 100% busy, 24% of power"


def test_a_wrapped_note_does_not_pass_for_the_next_one():
    seen = shown("threads-producer-died.zip", 80).partition("Seen")[2].partition("Inferred")[0]
    assert [len(line) - len(line.lstrip()) for line in seen.splitlines()[1:]] == [10, 12]


def test_no_sentence_or_advice_has_a_word_of_the_codes_own():
    advice = [text for remedy in remedies().values() for text in (remedy.now, remedy.fix, remedy.if_slow)]
    advice += (text for row in ADVICE_BY_ENDING.values() for text in row.values())
    texts = [*templates().values(), *advice, *map(motion_name, get_args(Motion))]
    assert [text for text in texts if DIALECT.search(re.sub(r"\{.*?\}", "", text))] == []


@pytest.mark.parametrize(
    ("label", "said"),
    [
        ("the GPU", "waits for the GPU"),
        ("something in native code", "waits for something in native code"),
        ("multiprocessing queue.get()", "waits in multiprocessing queue.get()"),
        ("forming the NCCL communicator", "waits while forming the NCCL communicator"),
        ("inside the NVIDIA driver (uvm_ioctl)", "waits inside the NVIDIA driver (uvm_ioctl)"),
        ("running", "is running"),
        ("ended with KeyError", "has ended with KeyError"),
    ],
)
def test_a_label_becomes_a_sentence(label, said):
    assert predicate(label) == said


@pytest.mark.parametrize(
    ("file", "short"),
    [
        ("/srv/job/train.py", "train.py"),
        ("/srv/job/models/__init__.py", "models/__init__.py"),
        ("__init__.py", "__init__.py"),
        (SITE + "torch/cuda/__init__.py", "torch/cuda/__init__.py"),
        (SITE + "torch/utils/data/dataloader.py", "torch/.../dataloader.py"),
        (SITE + "aiohttp/web.py", "aiohttp/web.py"),
        (SITE + "six.py", "six.py"),
        ("/usr/lib/python3.11/asyncio/locks.py", "asyncio/locks.py"),
        ("/usr/lib/python3.11/threading.py", "threading.py"),
    ],
)
def test_a_librarys_file_does_not_pass_for_the_users(file, short):
    assert short_place(Frame("f", file, 3)) == f"{short}:3"


@pytest.mark.parametrize(("lock", "said"), [("inner", "the lock `inner`"), ("a logging lock", "a logging lock")])
def test_a_variable_does_not_read_as_a_word(lock, said):
    assert say(fact("relation.held_by", lock=lock)) == f"waits for {said}, held by"


@pytest.mark.parametrize(("rate", "said"), [(4.72, " (4.7/s)"), (0.25, " (one in 4 s)"), (2e10, "")])
def test_a_sum_gets_no_rate(rate, said):
    assert say(fact("motion.went", name="n", first=1, last=9, rate=rate)) == f"n went from 1 to 9{said}"


@pytest.mark.parametrize("name", ["training.one_rank_at_the_wrong_port", "training-one-rank-at-the-wrong-port.zip"])
def test_the_rank_at_the_wrong_port_has_a_row_of_its_own(name):
    verdict = diagnosis(name).verdict
    assert [link.ranks for link in verdict.chain] == [group.ranks for group in verdict.ranks] == [(0, 1), (2,)]


def test_advice_fits_the_ending():
    assert ADVICE_BY_ENDING.keys() <= templates().keys()
    assert "both ends of the pipe" in advice("files.named_pipe_with_no_reader", "fix")
    assert "delete" not in advice("files.posix_lock_of_another_run", "now")
    assert "delete" in advice("files.stale_soft_lock", "now")


def test_a_job_that_died_of_an_exception_gets_no_advice_on_hangs():
    (only,) = diagnosis("dead-job-rank-raises.zip").verdict.advice
    assert (only.kind, only.text) == ("now", "fix what raised that exception, then restart")


def test_a_job_that_may_be_healthy_is_not_told_to_end():
    assert advice("gpus.long_kernel_at_full_power", "now").startswith("if it is hung: ")
    assert not advice("gpus.endless_kernel", "now").startswith("if")


@pytest.mark.parametrize("prefix", ["[E ProcessGroupNCCL.cpp:1515] [PG ID 0 PG GUID 0(default_pg) Rank 2]", "[Rank 2]"])
def test_a_logs_excerpt_does_not_begin_inside_a_bracket(tmp_path, prefix):
    line = f"{prefix} ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring\n"
    excerpt = diagnosed_text(tmp_path, line).summary.partition("`")[2]
    assert excerpt.startswith(("ProcessGroupNCCL's", "[Rank 2] ProcessGroupNCCL's")), excerpt


@pytest.mark.parametrize("words", ["rank 12", "9m 55s", "3 s", "--window 60", "kill -9 4242", "kill -CONT 4242"])
def test_a_number_stays_on_the_line_of_its_word(words):
    for before in range(20, 31):
        assert words in screen.plain(screen.labelled("Seen", f"{'x' * before} {words} more", 40))


def test_a_run_of_frames_with_no_symbol_is_one_row():
    frames = (*[Frame("??", library="libc.so.6")] * 3, Frame("main", library="python"))
    assert native_rows(frames) == [("?? (3 frames)", "libc.so.6"), ("main", "python")]
