"""What a tick leaves unread, and that a deadlock or a new process is still noticed in time."""

from types import SimpleNamespace

import pytest

from hangdoctor.watch.jobs import births, blocked_threads


@pytest.mark.parametrize("blocks_at", [10, 11, 12])
def test_a_running_thread_is_read_every_third_tick_and_found_within_six_of_blocking(monkeypatch, blocks_at):
    threads, read_at, found_at = blocked_threads.BlockedThreads(), set(), []
    monkeypatch.setattr(blocked_threads, "_waits_for_ever", lambda pid, tid: True)
    monkeypatch.setattr(blocked_threads.procfs, "numbered_entries", lambda path: [7])
    for now in range(30):
        monkeypatch.setattr(
            blocked_threads, "_counts", lambda pid, tid, now=now: read_at.add(now) or 1 + min(now, blocks_at)
        )
        if threads.newly_blocked_pid([7], now, rest_s=2.5):
            found_at.append(now)
    assert sorted(read_at)[:4] == [0, 3, 6, 9]
    assert len(found_at) == 1 and 3 <= found_at[0] - blocks_at <= 6


@pytest.mark.parametrize(
    ("last_pids", "parents", "concerns"),
    [
        ((100, 100), {}, False),
        ((100, 103), {101: 1, 103: 101}, False),
        ((100, 103), {101: 1, 103: 7}, True),
        ((5, 8), {7: 1}, True),
        ((100, 5000), {}, True),
        ((32767, 300), {}, True),
        ((None, None), {}, True),
    ],
    ids=["none born", "strangers", "a child", "a reused PID", "too many", "the ids wrap", "the kernel does not tell"],
)
def test_the_job_is_listed_again_unless_no_new_process_is_its_own(monkeypatch, last_pids, parents, concerns):
    stats = {pid: SimpleNamespace(pid=pid, parent=parent) for pid, parent in parents.items()}
    monkeypatch.setattr(births, "_last_pid", iter(last_pids).__next__)
    monkeypatch.setattr(births.procfs, "stat", stats.get)
    watch = births.Births()
    assert (watch.may_concern({7}), watch.may_concern({7})) == (True, concerns)
