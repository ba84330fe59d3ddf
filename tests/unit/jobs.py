"""Makes a capture of processes that wait, where `builder` makes one of a loop.

job(process(1, waiter("get queue.py", "wait threading.py", call=FUTEX)), process(2, waiter(call=SLEEP), parent=1))
"""

from dataclasses import dataclass

from msgspec.structs import replace

from hangdoctor.model import (
    CAPTURE_FORMAT,
    Capture,
    Frame,
    Log,
    OpenFile,
    Process,
    ProcessSample,
    Snapshot,
    SourceLine,
    StackTable,
    SystemCall,
    Thread,
    ThreadSample,
    Value,
)

SAMPLES = 5
FUTEX = SystemCall("futex", timed=False)
SLEEP = SystemCall("clock_nanosleep", timed=True, expires_s=1)
PYTHON = "/usr/lib/python3.11/"


def pipe(number, writable=False):
    return OpenFile("pipe", f"pipe:[{number}]", 10 + number, number, readable=not writable, writable=writable)


def on(name, *files, **more):
    return SystemCall(name, files, **{"timed": False} | more)


@dataclass
class _Waiter:
    frames: tuple
    line: int
    native: tuple
    wakes: bool
    counts: bool
    sample: ThreadSample

    def record(self, stacks, tid, main):
        calls = [each.split() for each in self.frames]
        stack = [Frame("<module>" if main else "run", "/job/train.py", self.line)]
        stack += [
            Frame(name, PYTHON + ("site-packages/" if "torch/" in file else "") + file, 1) for name, file in calls
        ]
        numbers = {
            "stack": stacks.add(tuple(stack[::-1])) if self.line else None,
            "native": stacks.add(
                tuple(Frame(*each.split()[:1], library=each.split()[-1]) for each in self.native) or None
            ),
        }
        running = self.sample.state == "R"
        samples = (
            replace(
                self.sample,
                index=at,
                runs=1 + at * (self.wakes or self.counts or running),
                cpu_s=float(at * running),
                values=(Value(0, "step", "int", number=at),) if self.counts else (),
                **numbers,
            )
            for at in range(SAMPLES)
        )
        return Thread(tuple(samples), tid, tid if self.line else None, main=main)


def waiter(*frames, line=1, native=(), wakes=False, counts=False, state="S", **sample):
    """`frames` are a library's, outermost first, below one of the job's own. With `line=0` it has no Python stack."""
    return _Waiter(frames, line, native, wakes, counts, ThreadSample(state=state, **sample))


def process(pid, *threads, rank=None, sample=None, **record):
    """`rank` is a number and the size of its world."""
    variables = dict(zip(("RANK", "WORLD_SIZE"), map(str, rank), strict=True)) if rank else {}
    samples = tuple(ProcessSample(at, float(at), **{"state": "S"} | (sample or {})) for at in range(SAMPLES))
    environment = variables | record.pop("environment", {})
    return Process(pid, name="job", python="3.11", environment=environment, samples=samples, **record), threads


def job(*processes, log=(), source=None, silent_hosts=(), **snapshot):
    stacks = StackTable()
    records = tuple(
        replace(record, threads=tuple(t.record(stacks, record.pid + 100 * at, not at) for at, t in enumerate(threads)))
        for record, threads in processes
    )
    more = {
        "live": True,
        "logs": (Log("job.log", tuple(log), tuple(each.pid for each in records)),),
        "sources": (SourceLine("/job/train.py", 1, source),) if source else (),
    }
    host = Snapshot("host", processes=records, stacks=stacks.stacks(), **more | snapshot)
    return Capture(CAPTURE_FORMAT, (host,), gaps=tuple(silent_hosts), timeout_s=0)
