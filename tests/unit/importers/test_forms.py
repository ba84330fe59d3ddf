"""Stacks behind prefixes that nobody has listed, through rich, and as people retype them."""

import contextlib
import io
import itertools
import logging
import random
import re
import sys
from pathlib import Path

import pytest
from rich.console import Console
from rich.logging import RichHandler
from rich.traceback import Traceback

import hangdoctor
from hangdoctor.formats.paste.pasted_lines import pasted_lines
from tests.support.pastes import C10D, IN_A_READ, IN_ALL_REDUCE, IN_BARRIER, REPORTS, py_spy, timeout_line
from tests.support.thorough import combinations, sampled


@pytest.fixture
def load(tmp_path_factory):
    def load(*texts, **files):
        folder = tmp_path_factory.mktemp("paste")
        for name, text in (files | {f"paste{'s' * at}": text for at, text in enumerate(texts)}).items():
            (folder / name).write_text(text, "utf-8")
        return hangdoctor.load(folder)

    return load


def gist(capture):
    verdict = hangdoctor.diagnose(capture)
    culprit = verdict.culprit
    return verdict.state, verdict.waits_in, verdict.cause, culprit.rank, culprit.line, culprit.function


def stacks(capture):
    """Each process's rank, and its threads' Python frames."""
    return [
        (process.rank, *(snapshot.stacks[thread.samples[-1].stack] for thread in process.threads))
        for snapshot in capture.snapshots
        for process in snapshot.processes
    ]


# `n` counts all lines, `own` the writer's, and `tick` is a coarse clock.
PREFIXES = [
    "[trainer{w}|{w}]:",
    "[2026-02-22 23:55:{tick:02}] worker-{w} >> ",
    "[2026-02-22 23:55:{tick:02} DP0 TP{w}] ",
    "Feb 22 23:55:{tick:02} gpu7 python[51{w}0]: ",
    "<job 4411/{w}> #{n} ",
    "{name} | ",
    "gpu{w}\t{own}\t",
    "17{n:08}.25 node-{w}.cluster.local stderr ",
    "t={tick}s task[{w:>3}] ~ ",
    "{{{name}}} {n:x}f3a9c1 INFO: ",
    "I|03.14 09-26-{tick:02}|w{w}| ",
]


def prefixed(prefix, texts, is_interleaved=True):
    lines = [(own, w, line) for w, text in enumerate(texts) for own, line in enumerate(text.splitlines())]
    return "".join(
        prefix.format(w=w, n=n + 8, own=own, tick=n // 4, name=("oak", "elm", "ash")[w]) + line + "\n"
        for n, (own, w, line) in enumerate(sorted(lines) if is_interleaved else lines)
    )


@pytest.mark.parametrize(("prefix", "name"), combinations(PREFIXES, [name for name in REPORTS if name != "py-spy top"]))
def test_any_prefix_before_any_form(load, prefix, name):
    files = REPORTS[name][0]
    assert gist(load(**{file: prefixed(prefix, [text]) for file, text in files.items()})) == gist(load(**files))


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("is_interleaved", [True, False])
@pytest.mark.parametrize("has_headers", [True, False])
def test_an_unknown_prefix_keeps_writers_apart_and_gives_no_rank(load, prefix, is_interleaved, has_headers):
    frames = (IN_ALL_REDUCE, IN_A_READ, IN_BARRIER)
    texts = [py_spy(1, *stack) if has_headers else "\n".join(stack) for stack in frames]
    expected = [stack for text in texts for stack in stacks(load(text))]
    assert stacks(load(prefixed(prefix, texts, is_interleaved))) == expected


@pytest.mark.parametrize(
    ("prefix", "says"),
    [
        ("<host=a rank={w} step={n}> ", True),
        ("RANK {w} | ", True),
        ("(global_rank: {w}) ", True),
        ("worker-0 >> [rank{w}]: ", True),
        ("<local_rank={w}> ", False),
        ("(node rank {w}) ", False),
    ],
)
def test_a_rank_only_where_the_prefix_says_so(load, prefix, says):
    found = stacks(load(prefixed(prefix, REPORTS["py-spy, different calls"][0].values())))
    assert [rank for rank, _ in found] == ([0, 1, 2] if says else [None] * 3)


@pytest.mark.parametrize("number", ["{n}:", "{n:>6}\t"], ids=["grep -n", "cat -n"])
def test_line_numbers_are_no_ranks(load, number):
    text = py_spy(7100, *IN_A_READ)
    assert stacks(load(prefixed(number, [text]))) == stacks(load(text))


LOGS = [
    ["DeepEP timeout check failed: rank = 6, value = 0", "DeepEP timeout check failed: rank = 6, value = 1"],
    ["Saving checkpoint (trainer.py:88)", "Saving optimizer (trainer.py:91)", "Saving took 3 s"],
    ["Epoch 1: loss 0.5", "Epoch 2: loss 0.4", "Epoch 3: loss 0.3"],
    ["Worker 1 failed: Traceback (most recent call last):", "Worker 2 failed: Traceback (most recent call last):"],
    ["loader.py:12 Starting the workers", "loader.py:19 Waiting for data"],
    ["loader.py:12 Starting", "step 1", "loader.py:12 Starting"],
    ["/srv/a.py:3: UserWarning: old", "/srv/b.py:9: FutureWarning: older"],
    ["| step | loss |", "| 1 | 0.5 |", "│ name │ size │"],
]


@pytest.mark.parametrize("lines", LOGS, ids=lambda lines: lines[0])
def test_ordinary_lines_keep_their_words(lines):
    assert [line for _, line in pasted_lines("\n".join(lines))] == lines


def test_a_word_before_frames_is_still_part_of_a_message():
    lines = ['wandb:   File "/a.py", line 1, in f', 'wandb:   File "/a.py", line 2, in g', "wandb:     g()"]
    found = [line.strip() for _, line in pasted_lines("\n".join([*lines, "wandb: Enter your choice:"]))]
    assert found == [line.removeprefix("wandb:").strip() for line in lines] + ["wandb: Enter your choice:"]


@pytest.fixture(scope="module")
def interrupt(tmp_path_factory):
    """A real one, in files with long paths. Their length decides where rich breaks them, so it is always the same."""
    root, names = Path(str(tmp_path_factory.mktemp("job")).ljust(80, "x")), {}
    sources = {
        f"envs/a-long-name/lib/python3.10/site-packages/{C10D}": "def barrier():\n    raise KeyboardInterrupt\n",
        "train.py": "def save_the_checkpoint():\n    step = ['#0  0x7f in f ()', '#1  0x7e in g ()'] * 4\n"
        "    barrier()\n",
        "main.py": "save_the_checkpoint()\n",
    }
    try:
        for name, source in sources.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(source)
            exec(compile(source, str(root / name), "exec"), names)
    except KeyboardInterrupt as error:
        return KeyboardInterrupt, error.with_traceback(error.__traceback__.tb_next), error.__traceback__


def plain(error):
    return logging.Formatter().formatException(error)


def logged(console, message, error=None, **options):
    logger = logging.Logger("job")
    logger.addHandler(RichHandler(console=console, **options))
    logger.error("starting")
    logger.error(message, exc_info=error)


def as_typer_does(console, error):
    console.print(Traceback.from_exception(*error, show_locals=True, suppress=[sys.modules["logging"]], width=None))


THROUGH_RICH = {
    "box": lambda console, error: console.print(Traceback.from_exception(*error, word_wrap=True)),
    "typer": as_typer_does,
    "print": lambda console, error: console.print(plain(error)),
    "RichHandler": lambda console, error: logged(console, "stopped", error),
    "RichHandler, no path": lambda console, error: logged(console, "stopped", error, show_path=False),
    "RichHandler's box": lambda console, error: logged(console, "stopped", error, rich_tracebacks=True),
}


def rendered(draw, width, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")  # as sys.stderr is
    draw(Console(file=file, width=width, force_terminal=width == 100, _environ={}))
    file.seek(0)
    return file.read()


@pytest.mark.parametrize(("form", "width"), combinations(THROUGH_RICH, [73, 80, 81, 94, 100, 160]))
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_traceback_through_rich(load, interrupt, form, width, encoding):
    text = rendered(lambda console: THROUGH_RICH[form](console, interrupt), width, encoding)
    clean = load(plain(interrupt))
    assert stacks(load(text)) == stacks(clean) and gist(load(text)) == gist(clean), text
    assert gist(clean)[1:] == ("collective", "unknown", None, 3, "save_the_checkpoint")


def test_a_path_that_just_fills_richs_column(load, interrupt):
    for width in range(130, 150):
        text = rendered(lambda console: logged(console, "stopped", interrupt), width)
        assert stacks(load(text)) == stacks(load(plain(interrupt))), text


@pytest.mark.parametrize("form", THROUGH_RICH)
@pytest.mark.parametrize("prefix", ["[rank{w}]: ", "<app rank={w}> "])
def test_two_ranks_through_rich(load, interrupt, form, prefix):
    text = rendered(lambda console: THROUGH_RICH[form](console, interrupt), 80)
    ((_, stack),) = stacks(load(plain(interrupt)))
    assert stacks(load(prefixed(prefix, [text, text]))) == [(0, stack), (1, stack)]


def test_a_box_without_its_top(load, interrupt):
    text = rendered(lambda console: THROUGH_RICH["box"](console, interrupt), 80)
    assert stacks(load(text.partition("\n")[2])) == stacks(load(text))


@pytest.mark.parametrize("width", [72, 80, 120])
@pytest.mark.parametrize("name", ["faulthandler", "pystack", "py-spy, a queue whose feeder's wait cannot be told"])
def test_dumps_through_rich_handler(load, width, name):
    (text,) = REPORTS[name][0].values()
    assert stacks(load(rendered(lambda console: logged(console, text), width))) == stacks(load(text))


@pytest.mark.parametrize("width", [90, 120])
def test_a_message_through_rich_handler(width):
    message = timeout_line(1, "ALLREDUCE").strip()
    text = rendered(lambda console: logged(console, message), width)
    assert [line for _, line in pasted_lines(text)] == ["ERROR starting", f"ERROR {message}"]


def written_as(form, separator="\n"):
    def retyped(frames):
        parts = (re.fullmatch(r"(\S+) \((.+):(\d+)\)", frame).groups() for frame in frames)
        return separator.join(form.format(n=n, f=f, p=p, l=line) for n, (f, p, line) in enumerate(parts, 1))

    return retyped


RETYPED = {
    "no header": written_as("{f} ({p}:{l})"),
    "comments": written_as("    {f} ({p}:{l})   # <-- here, as in a.py"),
    "pointers": written_as("{f} ({p}:{l})  \u2190 blocked"),
    "bullets": written_as("- `{f} ({p}:{l})`"),
    "numbers": written_as("{n}. **{f}** (`{p}:{l}`) - waits"),
    "arrows": written_as("{f} ({p}:{l})", " -> "),
    "arrows back": written_as("{f} ({p}:{l})", " <- "),
    "an arrow on written_as line": written_as("`{f}` ({p}:{l})", "\n  \u2192 "),
    "a tree": written_as("{f} ({p}:{l})", "\n  └─ "),
    "place first": written_as("{p}:{l} in {f}"),
    "place first, bare": written_as("  {p}:{l}  {f}"),
    "no brackets": written_as("{f}   {p}:{l}"),
    "at": written_as("at {f}() at {p}:{l}"),
    "profiler": written_as("{p}({l}): {f}"),
    "a table": lambda frames: (
        "| # | function | place |\n|---|---|---|\n" + written_as("| {n} | `{f}` | {p}:{l} |")(frames)
    ),
    "a table with lines": written_as("| {f} | {p} | {l} | waits |"),
    "links": lambda frames: re.sub(r"\w+\.py", r"[\g<0>](http://\g<0>/)", "\n".join(frames)),
    "escapes": lambda frames: "\n".join(frames).replace("_", "\\_"),
    "cut paths": written_as("{f} (.../{p}:{l})"),
    "File": written_as('  File "{p}", line {l}, in {f}'),
    "File, in a list": written_as('* File "{p}", line {l} in {f}  <- here'),
}


@pytest.mark.parametrize(("form", "frames"), combinations(RETYPED, [IN_ALL_REDUCE, IN_ALL_REDUCE[:-1], IN_A_READ]))
@pytest.mark.parametrize("step", [1, -1], ids=["innermost first", "outermost first"])
def test_retyped_stacks(load, form, step, frames):
    text, clean = f"It is stuck here:\n\n{RETYPED[form](frames[::step])}\n\nAny idea?\n", load(py_spy(7100, *frames))
    assert stacks(load(text)) == stacks(clean) and gist(load(text)) == gist(clean)


def test_arrows_give_the_order_where_the_frames_do_not(load):
    inner, outer = "load (data.py:5)", "step (train.py:9)"
    for text in (f"{outer} -> {inner}", f"{inner} <- {outer}", f"{outer}\n -> {inner}", f"{inner}\n{outer}"):
        assert gist(load(text))[-1] == "load"


@pytest.mark.parametrize(
    "text",
    [
        "0  0x00007f3a9a2f10d5 in cudaStreamSynchronize () from /lib/libcudart.so.12",
        "- cudaStreamSynchronize (libcudart.so.12)  <- spins\n- step (train.py:9)",
        "step (train.py:9) -> cudaStreamSynchronize (libcudart.so.12)",
        "* frame #0: 0x000000018ad0f3cc libcudart.so.12`cudaStreamSynchronize + 8",
        "Thread 7 (active)\n  cudaStreamSynchronize (cudart64_12.dll)\n  step (D:\\job\\train.py:9)",
    ],
)
def test_retyped_native_frames(load, text):
    assert gist(load(text))[1] == "gpu"


def test_a_module_that_is_being_imported_is_not_the_outermost_frame(load):
    frames = ["<module> (lib.py:1)", "_load (<frozen importlib._bootstrap>:241)", "go (train.py:9)"]
    assert stacks(load("\n".join(frames)))[0][1][0].file == "lib.py"


@pytest.mark.parametrize(
    "text",
    [
        "Ranks 0-1:\n{most}\n\nRank 2:\n{odd}",
        "**Ranks 0, 1** (stuck)\n```\n{most}\n```\n**Rank 2**\n```\n{odd}\n```",
        "### rank 2\n{odd}\n### ranks 0 and 1\n{most}",
        "- ranks 0-1: {most_in_line}\n- rank 2: {odd_in_line}",
        "| Rank | Stack |\n|--|--|\n| 0-1 | {most_in_line} |\n| 2 | {odd_in_line} |",
        'Ranks 0-1:\nThread 7100 (active): "MainThread"\n{most}\nRank 2:\nThread 7102 (active): "MainThread"\n{odd}',
    ],
)
def test_one_stack_for_several_ranks(load, text):
    parts = {"most": IN_ALL_REDUCE, "odd": IN_BARRIER}
    words = {name: "\n".join(frames) for name, frames in parts.items()}
    words |= {f"{name}_in_line": " <- ".join(frames) for name, frames in parts.items()}
    assert gist(load(text.format(**words))) == gist(load(**REPORTS["py-spy, different calls"][0]))


@pytest.mark.parametrize(("between", "end"), [("\n", None), ("\nand the other one:\n", -1), ("\n**TP1**\n", -1)])
def test_stacks_with_no_header_are_not_run_together(load, between, end):
    texts = ["\n".join(frames[:end]) for frames in (IN_ALL_REDUCE, IN_A_READ)]
    assert stacks(load(between.join(texts))) == list(itertools.chain(*(stacks(load(text)) for text in texts)))


@pytest.mark.parametrize(
    "library",
    [
        "C:\\Program Files\\Python311\\Lib\\",
        "C:\\Users\\me\\miniconda3\\envs\\ml\\lib\\",
        "/Library/Frameworks/Python.framework/Versions/3.11/lib/python3.11/",
    ],
)
@pytest.mark.parametrize("form", ["no header", "File"])
def test_paths_of_windows_and_macos(load, library, form):
    frames = ["wait ({}threading.py:320)", "get ({}queue.py:171)", "take (D:\\job\\lib\\work.py:9)"]
    found, clean = (load(RETYPED[form]([frame.format(at) for frame in frames])) for at in (library, ""))
    assert gist(found) == gist(clean) and gist(found)[-2:] == (9, "take")


def test_no_mixture_of_forms_crashes_a_reader(load, interrupt):
    texts = [rendered(lambda console, draw=draw: draw(console, interrupt), 80) for draw in THROUGH_RICH.values()]
    texts += [retype(IN_ALL_REDUCE) for retype in RETYPED.values()]
    texts += [text for files, _ in REPORTS.values() for text in files.values()]
    marks = [*'\n|"`_\u00b2\u0663', "", " " * 100, "**", "\nRanks 2-0:\n", "\n| Rank |\n", " -> "]
    chance = random.Random(0)
    for _ in sampled(range(200), 10):
        prefix = chance.choice(PREFIXES).replace(" ", chance.choice(marks), 1) * chance.randrange(2)
        text = prefixed(prefix, chance.sample(texts, 3), chance.random() < 0.5)
        for _ in range(8):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(marks) + text[at + chance.randrange(9) :]
        with contextlib.suppress(hangdoctor.HangdoctorError):
            assert hangdoctor.diagnose(load(text)).confidence != "high"


def test_a_line_that_is_blank_as_far_as_it_is_read_is_no_source(load):
    frame = '  File "/srv/job/train.py", line 9, in step\n'
    assert stacks(load(frame + " " * 5000 + "x")) == stacks(load(frame))
