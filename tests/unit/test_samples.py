"""The bundles in sample_dumps/ keep their verdicts, and the design's properties hold over all of them."""

import json

import msgspec
import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.model import Frame, Gap, SystemCall, Thread, ThreadSample
from tests.support.harness import ROOT, members

pytestmark = pytest.mark.parametrize(
    "bundle", sorted((ROOT / "sample_dumps").glob("*.zip")), ids=lambda path: path.stem
)
CONTRACT = ("state", "proven", "waits_in", "cause", "confidence", "culprit")
CONFIDENCE = ["low", "medium", "high"]


def gist(capture):
    verdict = msgspec.to_builtins(hangdoctor.diagnose(capture))
    return {key: verdict[key] for key in CONTRACT}


def each_snapshot(capture, change):
    return replace(capture, snapshots=tuple(map(change, capture.snapshots)))


def each_process(capture, change):
    return each_snapshot(capture, lambda each: replace(each, processes=tuple(map(change, each.processes))))


def each_sample(capture, change):
    def thread(old):
        return replace(old, samples=tuple(map(change, old.samples)))

    return each_process(capture, lambda each: replace(each, threads=tuple(map(thread, each.threads))))


def test_opens_whole_and_gives_its_verdict(bundle):
    inside, capture = members(bundle), hangdoctor.load(bundle)
    assert json.loads(msgspec.json.encode(capture)) == json.loads(inside["capture.json"])
    assert gist(capture) == {key: json.loads(inside["verdict.json"])[key] for key in CONTRACT}


def test_renumbering_the_ranks_renumbers_the_culprit(bundle):
    capture = hangdoctor.load(bundle)
    before, count = gist(capture), sum(len(group.ranks) for group in hangdoctor.diagnose(capture).ranks)

    def moved(rank):
        return (rank + 1) % count

    def process(old):
        ranks = {
            name: str(moved(int(value)))
            for name, value in (old.environment or {}).items()
            if name in ("RANK", "LOCAL_RANK")
        }
        return replace(old, environment=old.environment and old.environment | ranks)

    def sample(old):
        numbers = {
            at: each
            for at, each in enumerate(old.values)
            if each.name in ("rank", "i") and (each.number or 0) >= 0 and each.number is not None
        }
        return replace(
            old,
            values=tuple(
                replace(each, number=moved(each.number)) if at in numbers else each
                for at, each in enumerate(old.values)
            ),
        )

    if before["culprit"]["rank"] is not None:
        before["culprit"]["rank"] = moved(before["culprit"]["rank"])
    assert gist(each_sample(each_process(capture, process), sample) if count else capture) == before


def test_the_order_of_the_input_changes_nothing(bundle):
    capture = hangdoctor.load(bundle)
    turned = each_process(
        replace(capture, snapshots=capture.snapshots[::-1]),
        lambda each: replace(each, threads=each.threads[::-1], files=each.files[::-1]),
    )
    turned = each_snapshot(
        turned,
        lambda each: replace(each, processes=each.processes[::-1], sources=each.sources[::-1], logs=each.logs[::-1]),
    )
    assert gist(turned) == gist(capture)


@pytest.mark.parametrize("python", [True, False], ids=["tqdm's monitor", "native"])
def test_an_idle_thread_changes_nothing(bundle, python):
    capture = hangdoctor.load(bundle)
    stack = (
        Frame("wait", "/usr/lib/python3.11/threading.py", 331),
        Frame("run", "/opt/site-packages/tqdm/_monitor.py", 60),
        Frame("_bootstrap", "/usr/lib/python3.11/threading.py", 1002),
    )

    def snapshot(old):
        asleep = ThreadSample(
            0, "S", 0.1, runs=1, call=SystemCall("futex", timed=False), stack=len(old.stacks) if python else None
        )

        def process(each):
            thread = Thread(tuple(replace(asleep, index=sample.index) for sample in each.samples), 10**7 + each.pid)
            return replace(each, threads=(*each.threads, thread)) if each.python and each.threads else each

        return replace(old, stacks=(*old.stacks, stack), processes=tuple(map(process, old.processes)))

    assert gist(each_snapshot(capture, snapshot)) == gist(capture)


def test_a_running_stack_that_is_cut_or_has_bare_names_is_not_movement(bundle):
    capture = hangdoctor.load(bundle)

    def snapshot(old):
        torn = (tuple(replace(each, function=f"Other.{each.function}") for each in stack) for stack in old.stacks)
        return replace(old, stacks=(*old.stacks, *torn, (Frame("loads", "/usr/lib/python3.11/json/__init__.py", 346),)))

    def sample(old):
        spoiled = {1: len(capture.snapshots[0].stacks) + (old.stack or 0), 2: 2 * len(capture.snapshots[0].stacks)}
        running = old.state == "R" and old.stack is not None and len(capture.snapshots) == 1
        return replace(old, stack=spoiled.get(old.index, old.stack)) if running else old

    if (before := gist(capture))["cause"] == "busy_loop":
        assert gist(each_sample(each_snapshot(capture, snapshot), sample)) == before
    assert gist(each_snapshot(capture, snapshot)) == before


def with_less_evidence(capture):
    for name, nothing in {
        "lock": None,
        "native": None,
        "stack": None,
        "call": None,
        "values": (),
        "asleep_s": None,
    }.items():
        yield name, each_sample(capture, lambda each, less={name: nothing}: replace(each, **less))
    for name, nothing in {"sources": (), "logs": (), "driver": None}.items():
        yield name, each_snapshot(capture, lambda each, less={name: nothing}: replace(each, **less))
    for at, snapshot in enumerate(capture.snapshots):
        others = capture.snapshots[:at] + capture.snapshots[at + 1 :]
        yield f"host {snapshot.host}", replace(capture, snapshots=others)
        for unread in snapshot.processes:
            bare = replace(unread, threads=(), environment=None, files=(), command=())
            gap = Gap("denied", "stacks and memory", "there is no right to trace it", snapshot.host, unread.pid)
            processes = tuple(bare if each is unread else each for each in snapshot.processes)
            yield (
                f"pid {unread.pid}",
                replace(capture, snapshots=(*others, replace(snapshot, processes=processes, gaps=(gap,)))),
            )


def test_less_evidence_never_raises_confidence_or_makes_something_gone(bundle):
    capture = hangdoctor.load(bundle)
    whole = gist(capture)
    some_ended = any(each.exit or each.ended_children for host in capture.snapshots for each in host.processes)
    for dropped, less in with_less_evidence(capture):
        found = gist(less)
        if whole["state"] == "hung" and found["state"] == "hung":
            assert CONFIDENCE.index(found["confidence"]) <= CONFIDENCE.index(whole["confidence"]), dropped
        assert found["proven"] <= whole["proven"], dropped
        says_gone = found["cause"] in ("rank_exited", "child_died", "zombie")
        assert found["cause"] == whole["cause"] or some_ended or not says_gone, dropped
