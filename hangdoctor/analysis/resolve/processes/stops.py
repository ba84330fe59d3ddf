"""A process that cannot run: what stopped it, and what would let it go on."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.resolve.base import resolves
from hangdoctor.phrases import signal_name, signal_number

_FROM_THE_TERMINAL = (signal_number("SIGTTIN"), signal_number("SIGTTOU"))


def _terminal_signal(thread: ThreadNode) -> int | None:
    """Return the signal that the kernel sends for the thread's call, if that uses the terminal from the background."""
    call, last = thread.wait.sample.call, thread.proc.record.samples[-1]
    if call is None or not last.background_group or not any(file.kind == "terminal" for file in call.files):
        return None
    if call.name.startswith("read"):
        return signal_number("SIGTTIN")
    return signal_number("SIGTTOU") if call.name == "ioctl" or call.name.startswith("write") else None


def _terminal_user(proc: ProcessNode) -> ThreadNode | None:
    """Return the thread that used the terminal. The kernel stops its whole process group, so it may be a relative's."""
    group = proc.record.samples[-1].background_group
    stopped = (peer for peer in proc.host.procs if peer.main.mechanism == "stopped")
    peers = [peer for peer in stopped if group and peer.record.samples[-1].background_group == group]
    threads = (thread for peer in (proc, *peers) for thread in peer.threads)
    return next(filter(_terminal_signal, threads), None)


def _by_the_terminal(user: ThreadNode, number: int) -> End:
    key = "end.stopped_reading" if number == signal_number("SIGTTIN") else "end.stopped_writing"
    return End(Ranking.STOPPED, "stopped", fact(key, who=user.proc), blame=user)


def _by_a_signal(proc: ProcessNode) -> End:
    number, user = proc.record.samples[-1].stop_signal, _terminal_user(proc)
    if number is None and user:
        number = user.proc.record.samples[-1].stop_signal
    if number in _FROM_THE_TERMINAL and proc.record.samples[-1].background_group:
        return _by_the_terminal(user or proc.main, number)
    if number is None and user and (implied := _terminal_signal(user)):
        return replace(_by_the_terminal(user, implied), inferred=fact("inferred.terminal_stop"))
    name = signal_name(number) if number else fact("word.a_signal")
    return End(Ranking.STOPPED, "stopped", fact("end.stopped", who=proc, signal=name), blame=proc.main)


@resolves("stopped")
def stopped(job: Job, thread: ThreadNode) -> Need:
    proc, last = thread.proc, thread.proc.record.samples[-1]
    if last.frozen:
        reason, now = fact("end.frozen", who=proc), fact("now.thaw")
    elif last.tracer:
        reason, now = fact("end.traced", who=proc, tracer=last.tracer), fact("now.detach")
    else:
        return Need(_by_a_signal(proc))
    return Need(End(Ranking.STOPPED, "stopped", reason, blame=proc.main, now=now))
