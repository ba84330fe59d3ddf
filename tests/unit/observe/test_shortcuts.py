"""What saves time gives the same answers as the long way."""

import pickle
import random

import pytest
from msgspec.structs import replace

from hangdoctor.knowledge.line_search import is_found
from hangdoctor.knowledge.rows import FrameRow, pattern
from hangdoctor.model import Frame, Gap, Process, ProcessSample, ThreadSample
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.probe.messages import Reading, as_updates, joined


@pytest.mark.parametrize("seed", range(10))
def test_the_updates_so_far_make_up_the_latest_reading(seed):
    draw = random.Random(seed)
    threads = [ThreadReading(tid, "python", ThreadSample(0, "S"), 0.0) for tid in range(4)]
    reading, updates = Reading(Process(1), ProcessSample(0, 0.0, "S", 0), threads), []

    def steps():
        for step in range(12):
            thread, change = draw.choice(threads), draw.randrange(5)
            if change == 0:
                thread.sample = replace(thread.sample, runs=step)
            elif change == 1:
                thread.python = (Frame("train", "train.py", step),)
            elif change == 2:
                reading.gaps.append(Gap("failed", "a step", str(step)))
            elif change == 3:
                reading.process = replace(reading.process, age_s=step)
            yield reading

    for update in as_updates(steps()):
        assert len(update.threads) <= (1 if updates else 4)
        updates.append(pickle.loads(pickle.dumps(update)))
        assert joined(updates) == reading


@pytest.mark.parametrize(
    "text", ["get", "get|put", "get|", "_?get", r"get\w*", "(?i)GET", "<module>", "futex_wait|poll"]
)
def test_a_pattern_that_is_not_compiled_matches_as_if_it_were(text):
    for name in ("", "get", "put", "_get", "getter", "forget", "get|put", "<module>", "do_poll"):
        assert FrameRow(function=text).matches(Frame(name, "a.py")) == bool(pattern(text).fullmatch(name))
        assert is_found(text, name) == bool(pattern(text).search(name))
