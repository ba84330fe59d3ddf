"""One thread's motion. Only a thread that did not run, or is shown to repeat itself, can be part of a hang."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Motion, Progress
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change, users_code_changes
from hangdoctor.analysis.progress.loops import EnclosingLoop, changes_place, is_called_by_the_user, own_frames, pauses
from hangdoctor.analysis.progress.measures import clearest_change
from hangdoctor.analysis.progress.timeouts import is_rearmed, retries_a_silent_peer
from hangdoctor.analysis.progress.weighing import is_tally, weigh
from hangdoctor.knowledge.names import HEARTBEAT, WAITING, WAITING_WORDS
from hangdoctor.model import iterator_name

_STILL = Progress("still")
_STACK_CHANGES = Progress("advancing", fact("motion.stack"))


def has_not_run(thread: ThreadNode) -> bool:
    samples = thread.record.samples
    if not thread.proc.coverage.clock or samples[-1].runs is None or samples[-1].state == "R":
        return False
    return len({(sample.runs, sample.cpu_s) for sample in samples}) == 1


def _is_bookkeeping(change: Change) -> bool:
    """Return whether a change may be what a polling library keeps of its attempts."""
    return change.opaque or any(words.search(change.name) for words in (WAITING, HEARTBEAT))


def _sounds_like_waiting(thread: ThreadNode, loop: EnclosingLoop | None, work: list[Change]) -> bool:
    """Return whether all that changes, or all that is logged, speaks of waiting, in a loop that may be a wait."""
    if thread.has("polls") and all(map(_is_bookkeeping, work)):
        return True
    if loop and any(change.depth < loop.depth for change in work):
        return False
    if loop and loop.tested <= {"pure", "clock"} and pauses(thread):
        only_counts = loop.source.kind == "while" or all(is_tally(change, loop) for change in work)
        if not (loop.only_waits and only_counts) or loop.is_plain_for:
            return False
    names = [change.name.rpartition("(")[2].rstrip(")") for change in work if " " not in change.name]
    return (bool(names) and all(map(WAITING.search, names))) or _logs_only_waiting(thread)


def _logs_only_waiting(thread: ThreadNode) -> bool:
    lines = traffic.new_log_lines(thread.proc)
    return bool(lines) and all(map(WAITING_WORDS.search, lines))


def _counts_beside_others(thread: ThreadNode, loop: EnclosingLoop | None, work: list[Change]) -> bool:
    """Return whether a main thread only counts, beside other threads or children for which it may be waiting."""
    proc = thread.proc
    if loop is None or not loop.only_waits or loop.is_plain_for:
        return False
    if thread is not proc.main or not all(is_tally(change, loop) for change in work):
        return False
    has_threads = any(own_frames(sibling.wait) for sibling in proc.python_threads if sibling is not thread)
    return has_threads or any(not child.dead and "helper" not in child.roles for child in proc.children)


def _with_work(thread: ThreadNode, loop: EnclosingLoop | None, work: list[Change]) -> Progress:
    is_doubted = _sounds_like_waiting(thread, loop, work) or _counts_beside_others(thread, loop, work)
    may_only_wait = is_doubted and (pauses(thread) or thread.wait.timed)
    return Progress("ticking" if may_only_wait else "advancing", clearest_change(thread, work))


def _traffic_shows_nothing(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether a thread may move bytes while it only waits: a poll reads its file again, or logs a message."""
    if thread.has("polls"):
        return True
    if loop is None:
        return False
    only_asks_parties = loop.parties and not traffic.downloads(thread)
    if loop.only_waits or loop.fails or only_asks_parties:
        return True
    return "message" in loop.effects and (loop.only_times_out or traffic.rearms_an_alarm(thread))


def _by_files_in_open_loop(thread: ThreadNode, loop: EnclosingLoop) -> Motion | None:
    """Return what reads and writes show in a loop that is no `for`, and so may be a wait."""
    written, lines = traffic.written_bytes(thread), traffic.new_log_lines(thread.proc)
    if written and "message" not in loop.effects and not lines:
        return "advancing"
    is_plenty = traffic.file_bytes(thread) >= traffic.heartbeat_bytes(thread.proc)
    is_paced = pauses(thread) or (thread.wait.timed and thread.mechanism != "running")
    if loop.unread and (is_plenty or not is_paced):
        return "advancing"
    # The loop may print its results, or write a file as well.
    return "ticking" if written and len(set(lines)) != 1 else None


def _by_files(thread: ThreadNode, loop: EnclosingLoop | None) -> Motion | None:
    """Return what a thread's reads and writes show, given that it made some."""
    if thread.has("communicates") or thread.mechanism in ("dataloader", "idle", "gil"):
        return None
    coverage, is_a_trickle = thread.proc.coverage, not traffic.streams_data(thread)
    # filelock reads its holder's name again at each attempt (4.7).
    if thread.mechanism == "file_lock" and is_a_trickle and not traffic.written_bytes(thread):
        return None
    # Where the wait is not known, a few bytes may be a poll's, or a health probe's.
    is_wait_unknown = coverage.denied or (coverage.lacks_calls and thread.mechanism == "unseen")
    if is_wait_unknown and is_a_trickle:
        return "ticking"
    if loop and loop.source.kind != "for":
        return _by_files_in_open_loop(thread, loop)
    return "ticking" if pauses(thread) and _logs_only_waiting(thread) else "advancing"


def _by_traffic(thread: ThreadNode, loop: EnclosingLoop | None) -> Progress | None:
    if _traffic_shows_nothing(thread, loop):
        return None
    if socket_bytes := traffic.socket_bytes(thread):
        return Progress("advancing", fact("motion.socket", bytes=socket_bytes))
    file_bytes = traffic.file_bytes(thread)
    motion = _by_files(thread, loop) if file_bytes else None
    return Progress(motion, fact("motion.files", bytes=file_bytes)) if motion else None


def _stayed_in_one_iteration(loop: EnclosingLoop) -> bool:
    name = iterator_name(loop.source.first)
    parts = [part for state in loop.states for part in state.parts if part.name == name]
    return loop.source.kind == "for" and len(parts) > 1 and not any(part.opaque for part in parts)


def _unchanged_loop(loop: EnclosingLoop, if_repeating: Motion, if_unread: Motion) -> Progress:
    if loop.only_waits and not loop.may_be_reentered:
        return Progress(if_repeating, fact("motion.fails" if loop.source.retries else "motion.only_waits"))
    if loop.unread or loop.may_be_reentered:
        return Progress(if_unread, loop.unread or fact("motion.outer_loop_unread"))
    if loop.iterates:
        return Progress(if_repeating, fact("motion.same"))
    return Progress(if_unread, fact("motion.no_round"))


def _frame_states_read(thread: ThreadNode) -> int:
    return sum(len(sample.frame_states or ()) for sample in thread.record.samples)


def _running(thread: ThreadNode, loop: EnclosingLoop | None) -> Progress:
    if not thread.burns_cpu:
        return _STACK_CHANGES if changes_place(thread) else Progress("busy")
    if thread.mechanism == "spin":
        return Progress("spinning", fact("motion.one_call"))
    if loop and (loop.source.kind != "for" or loop.fails):
        unchanged = _unchanged_loop(loop, "spinning", "busy")
        if loop.iterates and unchanged.motion == "spinning":
            return unchanged
    # With neither its source nor its variables, a change of line may as well be a spin's.
    elif changes_place(thread) and (_frame_states_read(thread) or thread.proc.host.source(thread.wait.place)):
        return _STACK_CHANGES
    if "computing" in thread.roles and len({wait.stack for wait in thread.waits if wait.stack}) > 1:
        return _STACK_CHANGES
    return Progress("busy", loop.unread if loop and loop.iterates else None)


def _waits_until_ready(thread: ThreadNode, loop: EnclosingLoop) -> bool:
    """Return whether a timed wait only begins again at each timeout, and is no pause between iterations of work."""
    if loop.may_be_reentered:
        return False
    if thread.has("event"):
        return is_rearmed(thread) and not changes_place(thread)
    is_the_test = len(loop.source.tests) == 1 and set(loop.lines) == {loop.source.first}
    return thread.mechanism == "event_loop" and is_the_test and loop.only_times_out


def _pausing_outside_a_loop(thread: ThreadNode) -> Progress:
    if changes_place(thread):
        return _STACK_CHANGES
    has_states = _frame_states_read(thread) > 1 and thread.proc.host.source(thread.wait.place)
    if own_frames(thread.wait) and thread.proc.coverage.clock and not has_states:
        return Progress("unread", fact("motion.state_unread"))
    return _STILL


def _pausing(thread: ThreadNode, loop: EnclosingLoop) -> Progress:
    if _waits_until_ready(thread, loop):
        return Progress("repeating", fact("motion.only_waits"))
    if loop.source.kind != "for" or loop.only_waits or loop.fails:
        return _unchanged_loop(loop, "repeating", "unread")
    if changes_place(thread):
        return _STACK_CHANGES
    return _STILL if _stayed_in_one_iteration(loop) else Progress("unread", fact("motion.iterator_unread"))


def _may_work_between_timeouts(thread: ThreadNode, loop: EnclosingLoop) -> bool:
    """Return whether a wait may time out, and return to a loop that does more than wait again."""
    is_wait_unknown = thread.mechanism == "unseen" and thread.proc.coverage.lacks_calls
    if thread.has("rearms") and not is_wait_unknown:
        return False
    if not thread.wait.timed and thread.wait.sample.runs is not None:
        return False
    only_waits_again = is_rearmed(thread) or loop.only_times_out
    return not (only_waits_again or loop.only_waits or _stayed_in_one_iteration(loop))


def _times_out_into_unread_code(thread: ThreadNode) -> bool:
    """Return whether a timed wait may have returned to code of which neither the source nor the variables were read."""
    if not (thread.proc.coverage.clock and thread.wait.timed) or thread.has("rearms") or has_not_run(thread):
        return False
    is_read = _frame_states_read(thread) or thread.proc.host.source(thread.wait.place)
    return bool(own_frames(thread.wait)) and not is_read


def _blocked(thread: ThreadNode, loop: EnclosingLoop | None) -> Progress:
    is_a_wait = loop and (loop.only_waits or loop.fails)
    is_read_in_full = loop and not loop.unread
    if changes_place(thread) and not (is_a_wait or is_read_in_full):
        return _STACK_CHANGES
    if not thread.proc.coverage.clock and len({wait.mechanism for wait in thread.waits}) > 1:
        return _STACK_CHANGES
    if thread.has("communicates") and (arrived := traffic.bytes_from_peers(thread.proc)):
        return Progress("advancing", fact("motion.peers", bytes=arrived))
    if loop and loop.unread and _may_work_between_timeouts(thread, loop):
        return Progress("unread", loop.unread)
    if _times_out_into_unread_code(thread):
        return Progress("unread", fact("motion.state_unread"))
    return _STILL


def _by_wait(thread: ThreadNode, loop: EnclosingLoop | None) -> Progress:
    if traffic.is_fed(thread) and not (loop and loop.parties):
        return Progress("advancing", fact("motion.fed"))
    if thread.has("runs"):
        return _running(thread, loop)
    if not pauses(thread):
        return _blocked(thread, loop)
    return _pausing(thread, loop) if loop else _pausing_outside_a_loop(thread)


def _may_not_have_woken(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether a loop that would change something may just be asleep still, with no scheduler count to tell."""
    if loop is None or not thread.proc.coverage.clock or thread.wait.sample.runs is not None:
        return False
    return not loop.iterates and bool(loop.source.assigns or loop.source.kind == "for")


def _without_work(thread: ThreadNode, loop: EnclosingLoop | None, doubts: list[Change]) -> Progress:
    """Return the motion of a thread in which no change is surely work. `doubts` are the changes that may be."""
    if any(wait.has("moves_data") for wait in thread.waits):
        return Progress("advancing", fact("motion.transfers"))
    if loop is None and traffic.may_be_probed(thread) and not changes_place(thread):
        return _STILL
    by_traffic = _by_traffic(thread, loop)
    if by_traffic and by_traffic.motion == "advancing":
        return by_traffic
    by_wait = _by_wait(thread, loop)
    if by_wait.motion == "advancing":
        return by_wait
    in_doubt: Motion = "busy" if thread.has("runs") else "ticking"
    if doubts:
        return Progress(in_doubt, clearest_change(thread, doubts))
    return Progress(in_doubt, by_traffic.shown_by) if by_traffic else by_wait


def _only_retries(thread: ThreadNode, changes: list[Change]) -> bool:
    """Return whether a library retries a request that times out, which changes its own counts and logs a warning."""
    if thread.mechanism != "socket" or not retries_a_silent_peer(thread) or traffic.streams_data(thread):
        return False
    return not (is_called_by_the_user(thread.wait) or users_code_changes(thread, changes))


def motion_of(thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change], shared: set[int]) -> Progress:
    """Return a thread's motion and what shows it. Whether that is the job's work is left to the caller."""
    if _only_retries(thread, changes):
        return Progress("repeating", fact("motion.times_out"))
    is_blocked = not (thread.has("runs") or pauses(thread) or thread.mechanism == "gil")
    weights = [(change, weigh(thread, change, loop, shared, is_blocked)) for change in changes]
    if work := [change for change, weight in weights if weight == "work"]:
        return _with_work(thread, loop, work)
    progress = _without_work(thread, loop, [change for change, weight in weights if weight == "doubt"])
    if progress.motion == "repeating" and not changes and _may_not_have_woken(thread, loop):
        return _STILL
    return progress
