"""Makes a capture of ranks that train in step, from how long each takes before each collective.

training(3, lambda rank, step: 0.2 * (rank == 1))
"""

from msgspec.structs import replace

from hangdoctor.model import IN_MEMORY, FlightRecord, Frame, ProcessGroup, as_runs
from hangdoctor.model.lateness import Arrivals
from hangdoctor.model.process import Spot
from tests.unit.jobs import FUTEX, job, process, waiter
from tests.unit.recorded_jobs import FILE

NOW, WORK_S, WINDOW_S = 1.8e9, 0.1, 4
WORK_LINE, LATE_LINE, WAIT_LINE = 3, 5, 7
AT_WORK, LATE = (Frame("<module>", FILE, WORK_LINE),), (Frame("<module>", FILE, LATE_LINE),)
ALL_REDUCE = "all_reduce torch/distributed/distributed_c10d.py"
WAITING = Frame("all_reduce", "torch/distributed/distributed_c10d.py", 1), Frame("<module>", FILE, WAIT_LINE)


def call_times(size, delay_s, steps, calls_in_a_step=1):
    """Returns each call's times by rank. The last call is made at 0."""
    calls, began = [], 0.0
    for step in range(steps):
        ready = [began + WORK_S + delay_s(rank, step) for rank in range(size)]
        calls += [[time + 0.001 * call for time in ready] for call in range(calls_in_a_step)]
        began = max(calls[-1])
    return [[time - began for time in call] for call in calls]


def arrivals(calls, rank, group="0", backend="gloo", clock_s=0, **more):
    return Arrivals(group, backend, NOW + clock_s, 1, tuple(round(-1e6 * call[rank]) for call in calls), **more)


def spots(late_share, waiting_share, queued_share=0):
    shares = {AT_WORK: 1 - late_share - waiting_share, LATE: late_share, WAITING: waiting_share}
    queued = {AT_WORK: queued_share}
    return tuple(
        Spot(frames, round(100 * share), WINDOW_S * share, WINDOW_S * (share - queued.get(frames, 0)))
        for frames, share in shares.items()
        if share > 0
    )


def host(ranks, size, name="host", threads=None, **snapshot):
    """`ranks` has, for each rank of this host, its arrivals and its spots."""
    usual = {
        rank: waiter(line=LATE_LINE, state="R", counts=True)
        if not own_spots or any(spot.frames != WAITING and spot.sightings > 40 for spot in own_spots)
        else waiter(ALL_REDUCE, line=WAIT_LINE, call=FUTEX, counts=True)
        for rank, (_, own_spots) in ranks.items()
    }
    world = (ProcessGroup("0", "gloo", "default_pg", as_runs(range(size))),)
    records = tuple(
        FlightRecord(IN_MEMORY, rank, pid=10 + rank, process_groups=world, arrivals=tuple(own))
        for rank, (own, _) in ranks.items()
    )
    processes = (process(10 + rank, thread, rank=(rank, size)) for rank, thread in (usual | (threads or {})).items())
    capture = job(*processes, flight_records=records, **snapshot)
    (made,) = capture.snapshots
    followed = (
        replace(record, threads=(replace(record.threads[0], spots=ranks[record.pid - 10][1]),))
        for record in made.processes
    )
    return replace(capture, snapshots=(replace(made, host=name, processes=tuple(followed)),))


def training(size, delay_s, steps=60, calls_in_a_step=1, clocks_s=(0,), **more):
    """The ranks are split evenly over one host for each clock error in `clocks_s`."""
    calls = call_times(size, delay_s, steps, calls_in_a_step)
    recent = range(steps - 12, steps)
    delays_s = [sum(delay_s(rank, step) for step in recent) for rank in range(size)]
    longest_s = sum(max(delay_s(rank, step) for rank in range(size)) for step in recent)
    total_s, on_each = longest_s + WORK_S * len(recent), size // len(clocks_s)
    recorded = {key: more.pop(key) for key in ("backend", "has_transfers") if key in more}
    hosts = []
    for number, clock_s in enumerate(clocks_s):
        ranks = {
            rank: (
                [arrivals(calls, rank, clock_s=clock_s, **recorded)],
                spots(delays_s[rank] / total_s, (longest_s - delays_s[rank]) / total_s),
            )
            for rank in range(number * on_each, (number + 1) * on_each)
        }
        hosts.append(host(ranks, size, f"node{number}", **more))
    return replace(hosts[0], snapshots=tuple(capture.snapshots[0] for capture in hosts))
