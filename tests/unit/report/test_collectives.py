"""The table of a pending collective, in each form of the report."""

import json
import re

import pytest

import hangdoctor
from hangdoctor.model import Driver, Guard, SourceLine
from hangdoctor.observe.files.sources import describe_lines
from hangdoctor.report.render import screen
from tests.support.harness import members
from tests.unit.gpu_jobs import ON_A_SOCKET
from tests.unit.recorded_jobs import FILE, call, done, ranks

SOURCES = (
    SourceLine(FILE, 41, "dist.all_gather(parts, error)", on_rank=True, guard=Guard(40, "if rank <1:", 41, 41)),
    SourceLine(FILE, 72, "loss.backward()"),
)
GRADIENTS = [call(60, shape=(25165824,), dtype="BFloat16", line=None)]


def shown(capture):
    return screen.plain(screen.report(hangdoctor.diagnose(capture), capture, 160))


def test_every_form_has_the_table(tmp_path, save_in_process):
    capture = ranks([call(60, "all_gather", (1024,), line=41)], *[GRADIENTS] * 7, sources=SOURCES)
    table = """
  collective 60 of group default_pg, pending for 4m 10s; torch ends the job in 5m 50s
    rank 0     all_gather  float32[1024]       train.py:41  dist.all_gather(parts, error)  under `if rank <1:` (train.py:40)
    ranks 1-7  all_reduce  bfloat16[25165824]  train.py:72  loss.backward()  (line inferred)
"""  # noqa: E501
    assert table in shown(capture)
    inside = members(hangdoctor.save(capture, tmp_path))
    assert " ".join(table.split()) in " ".join(inside["report.md"].split())
    assert "all_reduce bfloat16[25165824]" in inside["report.html"] and "if rank &lt;1:" in inside["report.html"]
    (collective,) = json.loads(inside["verdict.json"])["collectives"]
    assert [(row["ranks"], row["operation"], row["line"], row["observed"]) for row in collective["calls"]] == [
        ([0], "all_gather", 41, True),
        ([1, 2, 3, 4, 5, 6, 7], "all_reduce", 72, False),
    ]


def test_of_two_lines_that_call_backward_neither_is_guessed():
    capture = ranks([call(60)], GRADIENTS, sources=(*SOURCES, SourceLine(FILE, 90, "penalty.backward()")))
    assert "as under backward" in shown(capture) and "backward()" not in shown(capture)


def test_a_guard_that_every_call_stands_under_is_not_quoted():
    outer, inner = Guard(2, "if distributed:", 3, 9), Guard(7, "if late:", 8, 8)
    sources = SourceLine(FILE, 5, guard=outer), SourceLine(FILE, 8, guard=inner)
    text = shown(ranks([call(5, line=5)], [call(5, "barrier", line=8)], sources=sources))
    assert "if late" in text and "if distributed" not in text


@pytest.mark.parametrize(
    ("condition", "is_quoted"),
    [
        ("if dist.get_world_size() > 1:", False),
        ("if dist.is_available() and dist.is_initialized():", False),
        ("elif args.distributed:", False),
        ("if args.distributed and step % 10 == 0:", True),
        ("if len(batch) % world_size > 1:", True),
    ],
)
def test_a_guard_that_holds_on_every_rank_is_not_quoted(condition, is_quoted):
    sources = SourceLine(FILE, 5), SourceLine(FILE, 8, guard=Guard(7, condition, 8, 8))
    assert (condition in shown(ranks([call(5, line=5)], [call(5, "barrier", line=8)], sources=sources))) == is_quoted


def test_it_stays_one_screen_when_every_rank_differs():
    text = shown(ranks(*([call(5, shape=(1 + rank,))] for rank in range(200))))
    assert len(text.splitlines()) < 24 and re.search(r"196 ranks +196 other calls", text)


@pytest.mark.parametrize(
    ("calls", "threads"), [([call(5)], {}), ([call(5, "barrier")], {}), ([done(4)], {1: ON_A_SOCKET}), (None, {})]
)
def test_a_gloo_job_hears_nothing_of_gpus(calls, threads):
    capture = ranks([call(5)], calls, backend="gloo", threads=threads, driver=Driver(absent="no NVIDIA driver"))
    assert not re.search("(?i)gpu|nccl|nvidia", shown(capture))


@pytest.mark.parametrize(
    ("code", "guard"),
    [
        ("if rank == 0:\n  if ready:\n    HERE", Guard(1, "if rank == 0:", 2, 3)),
        ("if a:\n  if b:  # why\n    HERE", Guard(2, "if b:", 3, 3)),
        ("if rank:\n  pass\nelse:\n  HERE", Guard(1, "if rank:", 4, 4, in_else=True)),
        ("if a:\n  pass\nelif (b and\n      c):\n  HERE", Guard(3, "elif (b and c):", 5, 5)),
        ("if HERE:\n  pass", None),
        ("if __name__ == '__main__':\n  HERE", None),
        ("if rank:\n  def f():\n    HERE", None),
    ],
)
def test_the_guard_of_a_line(code, guard):
    (line,) = describe_lines(FILE, code, {code[: code.index("HERE")].count("\n") + 1})
    assert line.guard == guard
