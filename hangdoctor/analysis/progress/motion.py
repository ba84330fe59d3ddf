"""One thread's motion. Only a thread that did not run, or is shown to repeat itself, can be part of a hang."""

from collections.abc import Collection

from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change
from hangdoctor.analysis.progress.loops import CircledLoop, changes_place, own_frames, pauses
from hangdoctor.analysis.progress.weighing import is_tally, weigh
from hangdoctor.analysis.progress.wording import describe_change
from hangdoctor.analysis.scene import Motion, Task, watched_s
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import WAITING, WAITING_WORDS
from hangdoctor.model import iterator_name
from hangdoctor.model.phrases import size

Judgement = tuple[Motion, str | None]
"""With what showed it."""


def has_not_run(task: Task) -> bool:
    samples = task.record.samples
    counts = {(sample.runs, sample.cpu_s) for sample in samples}
    return task.proc.live and len(counts) == 1 and samples[-1].runs is not None and samples[-1].state != "R"


def _sounds_like_waiting(task: Task, loop: CircledLoop | None, work: list[Change]) -> bool:
    """Only in a loop that has something to wait for."""
    if loop and any(each.depth < loop.depth for each in work):
        return False
    if loop and not loop.tested - {"pure", "clock"} and pauses(task):
        only_counts = loop.only_waits and all(is_tally(each, loop) or loop.source.kind == "while" for each in work)
        if not only_counts or (loop.source.kind == "for" and not loop.source.tests):
            return False
    lines = traffic.new_log_lines(task.proc)
    names = [each.name.rpartition("(")[2].rstrip(")") for each in work if " " not in each.name]
    return any(texts and all(map(words.search, texts)) for words, texts in ((WAITING, names), (WAITING_WORDS, lines)))


def _counts_beside_others(task: Task, loop: CircledLoop | None, work: list[Change]) -> bool:
    """A main thread that does nothing but count, while other threads or children exist, may be waiting for them."""
    if not (loop and loop.only_waits and task is task.proc.main and all(is_tally(each, loop) for each in work)):
        return False
    threads = (each for each in task.proc.python_tasks if each is not task and own_frames(each.wait))
    children = (each for each in task.proc.children if not each.dead and "helper" not in each.roles)
    return (loop.source.kind != "for" or bool(loop.source.tests)) and (any(threads) or any(children))


def _bytes_moved(task: Task, loop: CircledLoop | None) -> Judgement | None:
    """A poll reads the same file again, and a message is bytes too."""
    if loop and (loop.only_waits or loop.fails or loop.parties):
        return None
    if received := traffic.socket_bytes(task):
        return "advancing", f"{size(received)} crossed its socket"
    moved, written = traffic.file_bytes(task), traffic.written_bytes(task)
    if not moved or task.has("communicates") or task.mechanism in ("dataloader", "idle", "gil"):
        return None
    text, lines = f"it read or wrote {size(moved)}", traffic.new_log_lines(task.proc)
    if loop is None or loop.source.kind == "for":
        return ("ticking" if lines and pauses(task) and all(map(WAITING_WORDS.search, lines)) else "advancing"), text
    if written and "message" not in loop.effects and not lines:
        return "advancing", text
    is_plenty = moved >= thresholds.TRANSFER_BYTES_PER_S * (watched_s(task.proc) or 1)
    is_paced = pauses(task) or (task.wait.timed and task.mechanism != "running")
    if loop.unread and (is_plenty or not is_paced):
        return "advancing", text
    # It may print its results, or write a file as well.
    return ("ticking", text) if written and len(set(lines)) != 1 and not loop.is_from_first_release else None


def _stayed_in_one_round(loop: CircledLoop) -> bool:
    name = iterator_name(loop.source.first)
    parts = [part for state in loop.states for part in state.parts if part.name == name]
    return loop.source.kind == "for" and len(parts) > 1 and not any(part.opaque for part in parts)


def _unchanged_loop(loop: CircledLoop, repeats: Motion, unread: Motion) -> Judgement:
    if loop.only_waits and not loop.may_be_reentered:
        is_failing = loop.source.retries and not loop.is_from_first_release
        return repeats, "every attempt failed" if is_failing else "its loop only tests, pauses and logs"
    if loop.unread or loop.may_be_reentered:
        return unread, f"{loop.unread or 'the loop around it'} could not be read"
    if loop.goes_round:
        return repeats, "all that its loop can reach stayed the same"
    return unread, "no round of its loop was seen to end"


def _running(task: Task, loop: CircledLoop | None) -> Judgement:
    if task.mechanism == "spin":
        return "spinning", "it stayed in that one call"
    varies = len({wait.stack for wait in task.waits if wait.stack}) > 1
    is_open_ended = loop is not None and (loop.source.kind != "for" or loop.fails)
    if loop and is_open_ended and loop.goes_round:
        found = _unchanged_loop(loop, "spinning", "busy")
        if found[0] == "spinning":
            return found
    if (changes_place(task) and not is_open_ended) or (varies and "computing" in task.roles):
        return "advancing", "its stack moved"
    return "busy", f"{loop.unread} could not be read" if loop and loop.unread and loop.goes_round else None


def _pausing(task: Task, loop: CircledLoop | None) -> Judgement:
    if loop is None or (loop.source.kind == "for" and not loop.only_waits):
        if changes_place(task):
            return "advancing", "its stack moved"
        if loop is None:
            unread = own_frames(task.wait) and task.wait.sample.written_bytes is not None and not _has_states(task)
            return ("unread", "its state could not be read") if unread else ("still", None)
        return ("still", None) if _stayed_in_one_round(loop) else ("unread", "its loop's iterator could not be read")
    return _unchanged_loop(loop, "repeating", "unread")


def _has_states(task: Task) -> bool:
    states = [each for sample in task.record.samples for each in sample.frame_states or ()]
    return len(states) > 1 and all(each.unread != "its source" for each in states)


def _held_up(task: Task, loop: CircledLoop | None) -> Judgement:
    if changes_place(task) and not (loop and (loop.only_waits or not loop.unread)):
        return "advancing", "its stack moved"
    if not task.proc.live and len({wait.mechanism for wait in task.waits}) > 1:
        return "advancing", "its stack moved"
    if task.has("communicates"):
        sent = traffic.growth(sample.socket_bytes for sample in task.proc.record.samples)
        if sent > thresholds.TRANSFER_BYTES_PER_S * (watched_s(task.proc) or 1):
            return "advancing", f"{size(sent)} arrived from its peers"
    # At each timeout the wait may return to a loop that does more than wait again.
    line = task.proc.host.source(task.wait.place)
    may_return = not task.has("rearms") and (task.wait.timed or task.wait.sample.runs is None)
    if loop and loop.unread and may_return and not (line and line.rearmed) and not _stayed_in_one_round(loop):
        return ("still", None) if loop.only_waits else ("unread", f"{loop.unread} could not be read")
    return "still", None


def motion_of(task: Task, loop: CircledLoop | None, changes: list[Change], shared: Collection[int]) -> Judgement:
    runs = task.has("runs")
    held_up = not (runs or pauses(task) or task.mechanism == "gil")
    weights = [(each, weigh(task, each, loop, shared, held_up)) for each in changes]
    if work := [each for each, weight in weights if weight == "work"]:
        doubted = _sounds_like_waiting(task, loop, work) or _counts_beside_others(task, loop, work)
        return "ticking" if doubted and (pauses(task) or task.wait.timed) else "advancing", describe_change(task, work)
    moved = _bytes_moved(task, loop)
    if moved and moved[0] == "advancing":
        return moved
    if traffic.is_fed(task) and not (loop and loop.parties):
        return "advancing", "it is woken again and again"
    if runs:
        burns = (task.cpu_share or 0) >= thresholds.BUSY_SHARE
        found = (
            _running(task, loop)
            if burns
            else ("advancing", "its stack moved")
            if changes_place(task)
            else ("busy", None)
        )
    else:
        found = _pausing(task, loop) if pauses(task) else _held_up(task, loop)
    if found[0] == "advancing":
        return found
    doubts = [each for each, weight in weights if weight == "doubt"]
    if doubts or moved:
        return "busy" if runs else "ticking", describe_change(task, doubts) if doubts else moved and moved[1]
    return found
