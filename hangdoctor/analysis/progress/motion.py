"""One thread's motion. Only a thread that did not run, or is shown to repeat itself, can be part of a hang."""

from collections.abc import Collection

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Motion
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change
from hangdoctor.analysis.progress.loops import EnclosingLoop, changes_place, own_frames, pauses
from hangdoctor.analysis.progress.measures import clearest_change
from hangdoctor.analysis.progress.weighing import is_tally, weigh
from hangdoctor.knowledge.names import HEARTBEAT, WAITING, WAITING_WORDS
from hangdoctor.model import iterator_name

Judgement = tuple[Motion, Fact | None]
"""With what showed it."""


def has_not_run(thread: ThreadNode) -> bool:
    samples = thread.record.samples
    counts = {(sample.runs, sample.cpu_s) for sample in samples}
    return thread.proc.coverage.clock and len(counts) == 1 and samples[-1].runs is not None and samples[-1].state != "R"


def _is_bookkeeping(change: Change) -> bool:
    """What a library that asks again and again keeps of its attempts."""
    return change.opaque or any(words.search(change.name) for words in (WAITING, HEARTBEAT))


def _sounds_like_waiting(thread: ThreadNode, loop: EnclosingLoop | None, work: list[Change]) -> bool:
    """Only in a loop that has something to wait for."""
    if thread.has("polls") and all(map(_is_bookkeeping, work)):
        return True
    if loop and any(each.depth < loop.depth for each in work):
        return False
    if loop and not loop.tested - {"pure", "clock"} and pauses(thread):
        only_counts = loop.only_waits and all(is_tally(each, loop) or loop.source.kind == "while" for each in work)
        if not only_counts or (loop.source.kind == "for" and not loop.source.tests):
            return False
    lines = traffic.new_log_lines(thread.proc)
    names = [each.name.rpartition("(")[2].rstrip(")") for each in work if " " not in each.name]
    return any(texts and all(map(words.search, texts)) for words, texts in ((WAITING, names), (WAITING_WORDS, lines)))


def _counts_beside_others(thread: ThreadNode, loop: EnclosingLoop | None, work: list[Change]) -> bool:
    """A main thread that does nothing but count, while other threads or children exist, may be waiting for them."""
    if not (loop and loop.only_waits and thread is thread.proc.main and all(is_tally(each, loop) for each in work)):
        return False
    threads = (each for each in thread.proc.python_threads if each is not thread and own_frames(each.wait))
    children = (each for each in thread.proc.children if not each.dead and "helper" not in each.roles)
    return (loop.source.kind != "for" or bool(loop.source.tests)) and (any(threads) or any(children))


def _only_tries_again(thread: ThreadNode, loop: EnclosingLoop) -> bool:
    return loop.only_times_out or traffic.rearms_an_alarm(thread)


def _bytes_moved(thread: ThreadNode, loop: EnclosingLoop | None) -> Judgement | None:
    """A poll reads the same file again, and a message is bytes too."""
    may_poll = loop and (loop.only_waits or loop.fails or (loop.parties and not traffic.downloads(thread)))
    if thread.has("polls") or may_poll or (loop and "message" in loop.effects and _only_tries_again(thread, loop)):
        return None
    if received := traffic.socket_bytes(thread):
        return "advancing", fact("motion.socket", bytes=received)
    moved, written = traffic.file_bytes(thread), traffic.written_bytes(thread)
    if not moved or thread.has("communicates") or thread.mechanism in ("dataloader", "idle", "gil"):
        return None
    # filelock reads its holder's name again at each attempt (4.7).
    if not written and not traffic.streams_data(thread) and thread.mechanism == "file_lock":
        return None
    shown, lines = fact("motion.files", bytes=moved), traffic.new_log_lines(thread.proc)
    # Where its wait is not known, a few bytes may be a poll's, or a health probe's.
    is_unknown = thread.proc.coverage.denied or (thread.proc.coverage.lacks_calls and thread.mechanism == "unseen")
    if is_unknown and not traffic.streams_data(thread):
        return "ticking", shown
    if loop is None or loop.source.kind == "for":
        return ("ticking" if lines and pauses(thread) and all(map(WAITING_WORDS.search, lines)) else "advancing"), shown
    if written and "message" not in loop.effects and not lines:
        return "advancing", shown
    is_plenty = moved >= traffic.heartbeat_bytes(thread.proc)
    is_paced = pauses(thread) or (thread.wait.timed and thread.mechanism != "running")
    if loop.unread and (is_plenty or not is_paced):
        return "advancing", shown
    # It may print its results, or write a file as well.
    return ("ticking", shown) if written and len(set(lines)) != 1 else None


def _stayed_in_one_round(loop: EnclosingLoop) -> bool:
    name = iterator_name(loop.source.first)
    parts = [part for state in loop.states for part in state.parts if part.name == name]
    return loop.source.kind == "for" and len(parts) > 1 and not any(part.opaque for part in parts)


def _unchanged_loop(loop: EnclosingLoop, repeats: Motion, unread: Motion) -> Judgement:
    if loop.only_waits and not loop.may_be_reentered:
        return repeats, fact("motion.fails" if loop.source.retries else "motion.only_waits")
    if loop.unread or loop.may_be_reentered:
        return unread, loop.unread or fact("motion.outer_loop_unread")
    if loop.goes_round:
        return repeats, fact("motion.same")
    return unread, fact("motion.no_round")


def _running(thread: ThreadNode, loop: EnclosingLoop | None) -> Judgement:
    if not thread.burns_cpu:
        return ("advancing", fact("motion.stack")) if changes_place(thread) else ("busy", None)
    if thread.mechanism == "spin":
        return "spinning", fact("motion.one_call")
    varies = len({wait.stack for wait in thread.waits if wait.stack}) > 1
    is_open_ended = loop is not None and (loop.source.kind != "for" or loop.fails)
    if loop and is_open_ended and loop.goes_round:
        found = _unchanged_loop(loop, "spinning", "busy")
        if found[0] == "spinning":
            return found
    if (changes_place(thread) and not is_open_ended) or (varies and "computing" in thread.roles):
        return "advancing", fact("motion.stack")
    return "busy", loop.unread if loop and loop.goes_round else None


def _waits_until_ready(thread: ThreadNode, loop: EnclosingLoop) -> bool:
    """Return whether its timed wait is no pause between rounds of work: at each timeout it only begins again."""
    if loop.may_be_reentered:
        return False
    if thread.has("event"):
        line = thread.proc.host.source(thread.wait.place)
        return line is not None and line.rearmed and not changes_place(thread)
    is_the_test = len(loop.source.tests) == 1 and set(loop.lines) == {loop.source.first}
    return thread.mechanism == "event_loop" and is_the_test and loop.only_times_out


def _pausing(thread: ThreadNode, loop: EnclosingLoop | None) -> Judgement:
    if loop and _waits_until_ready(thread, loop):
        return "repeating", fact("motion.only_waits")
    if loop is None or (loop.source.kind == "for" and not (loop.only_waits or loop.fails)):
        if changes_place(thread):
            return "advancing", fact("motion.stack")
        if loop is None:
            unread = (
                own_frames(thread.wait) and thread.wait.sample.written_bytes is not None and not _has_states(thread)
            )
            return ("unread", fact("motion.state_unread")) if unread else ("still", None)
        return ("still", None) if _stayed_in_one_round(loop) else ("unread", fact("motion.iterator_unread"))
    return _unchanged_loop(loop, "repeating", "unread")


def _has_states(thread: ThreadNode) -> bool:
    states = [each for sample in thread.record.samples for each in sample.frame_states or ()]
    return len(states) > 1 and bool(thread.proc.host.source(thread.wait.place))


def _held_up(thread: ThreadNode, loop: EnclosingLoop | None) -> Judgement:
    if changes_place(thread) and not (loop and (loop.only_waits or loop.fails or not loop.unread)):
        return "advancing", fact("motion.stack")
    if not thread.proc.coverage.clock and len({wait.mechanism for wait in thread.waits}) > 1:
        return "advancing", fact("motion.stack")
    if thread.has("communicates") and (arrived := traffic.bytes_from_peers(thread.proc)):
        return "advancing", fact("motion.peers", bytes=arrived)
    # At each timeout the wait may return to a loop that does more than wait again.
    line = thread.proc.host.source(thread.wait.place)
    rearms = thread.has("rearms") and not (thread.mechanism == "unseen" and thread.proc.coverage.lacks_calls)
    may_return = not rearms and (thread.wait.timed or thread.wait.sample.runs is None)
    is_rearmed = (line is not None and line.rearmed) or (loop is not None and loop.only_times_out)
    if loop and loop.unread and may_return and not is_rearmed and not _stayed_in_one_round(loop):
        return ("still", None) if loop.only_waits else ("unread", loop.unread)
    return "still", None


def _may_count_on_waking(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Without scheduler counts, a loop that went round and changed nothing looks like one that has not woken yet."""
    if loop is None or not thread.proc.coverage.clock or thread.wait.sample.runs is not None:
        return False
    return not loop.goes_round and bool(loop.source.assigns or loop.source.kind == "for")


def motion_of(
    thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change], shared: Collection[int]
) -> Judgement:
    runs = thread.has("runs")
    held_up = not (runs or pauses(thread) or thread.mechanism == "gil")
    weights = [(each, weigh(thread, each, loop, shared, held_up)) for each in changes]
    if work := [each for each, weight in weights if weight == "work"]:
        doubted = _sounds_like_waiting(thread, loop, work) or _counts_beside_others(thread, loop, work)
        may_only_wait = doubted and (pauses(thread) or thread.wait.timed)
        return "ticking" if may_only_wait else "advancing", clearest_change(thread, work)
    if any(wait.has("moves_data") for wait in thread.waits):
        return "advancing", fact("motion.transfers")
    if loop is None and traffic.may_be_probed(thread) and not changes_place(thread):
        return "still", None
    moved = _bytes_moved(thread, loop)
    if moved and moved[0] == "advancing":
        return moved
    if traffic.is_fed(thread) and not (loop and loop.parties):
        return "advancing", fact("motion.fed")
    found = (_running if runs else _pausing if pauses(thread) else _held_up)(thread, loop)
    if found[0] == "advancing":
        return found
    if found[0] == "repeating" and not changes and _may_count_on_waking(thread, loop):
        found = "still", None
    doubts = [each for each, weight in weights if weight == "doubt"]
    if doubts or moved:
        return "busy" if runs else "ticking", clearest_change(thread, doubts) if doubts else moved[1] if moved else None
    return found
