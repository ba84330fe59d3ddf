"""What was seen of one process, its threads and its asyncio tasks."""

from typing import Literal

from hangdoctor.model.communicators import Communicator
from hangdoctor.model.record import Record
from hangdoctor.model.schedulers import PoolMember, PoolWork

FileKind = Literal["file", "pipe", "fifo", "socket", "terminal", "device", "other"]
SocketState = Literal["listening", "connecting", "connected", "closed by its peer", "closing", "closed"]
PartyKind = Literal["thread", "process", "pool", "future"]
LockKind = Literal["lock", "rlock", "mutex", "rwlock", "semaphore", "join", "gil"]


class Frame(Record, frozen=True):
    """A Python frame has a file; a native or kernel frame has a library or module, where that is known."""

    function: str
    file: str | None = None
    line: int | None = None
    library: str | None = None

    @property
    def name(self) -> str:
        """Return the function's name without its class. py-spy qualifies names, and our own reader does not."""
        return self.function.rpartition(".")[2]


Stack = tuple[Frame, ...]
"""Innermost frame first."""


class Value(Record, frozen=True):
    """A local, a global that the frame uses, or an attribute of either. Text is never kept."""

    depth: int
    """Which frame, counted from the outermost, so that it stays the same while inner calls come and go."""
    name: str
    type: str | None = None
    address: int | None = None
    number: int | float | None = None
    digest: int | None = None
    """Tells whether the content changed. Keyed with a secret that is thrown away."""
    shared: bool = False
    """A global or an attribute, which another thread may be the one to change."""


class Part(Record, frozen=True):
    """One variable or attribute that a frame can reach, with all that it contains."""

    name: str
    digests: tuple[int, ...]
    """Keyed as `Value.digest` is. A running thread is read several times, and each different reading is kept."""
    place: int | None = None
    """A number that is the same in every thread that reaches the same thing. None for a number or text in a local."""
    opaque: bool = False
    """A library's object, whose bytes can change without any work being done."""
    mutable: bool = False
    """Anything but a number or a text."""


def iterator_name(line: int) -> str:
    """Return the name of the part that is the iterator of the `for` on this line."""
    return f"the `for` on line {line}"


class Party(Record, frozen=True):
    """A thread, process or result that a frame's loop has a handle on."""

    kind: PartyKind
    number: int | None = None
    """A thread's ident, a process's PID, or a future's address."""


class FrameState(Record, frozen=True):
    """All that one frame of the job's own code can reach from the loop or statement that it stands in."""

    depth: int
    function: str
    parts: tuple[Part, ...] = ()
    parties: tuple[Party, ...] = ()
    unread: str | None = None
    """What kept the read from being whole."""
    own_functions: tuple[str, ...] = ()
    """The job's own functions that the frame names, and the special methods that it may call."""
    instructions: tuple[int, ...] = ()
    """Where the frame stood, each time that it was seen to have moved during the read."""
    hurried: bool = False
    """Only its numbers and short texts were read, so that the window would end on time."""


class Socket(Record, frozen=True):
    protocol: Literal["tcp", "udp", "unix"]
    state: SocketState | None = None
    local: str | None = None
    peer: str | None = None
    peer_inode: int | None = None
    """0 for a connection that its listener has not accepted."""
    received: int | None = None
    sent: int | None = None
    unsent: int | None = None
    silent_s: float | None = None
    unanswered: bool = False
    """It has received something since it last sent."""
    retries: int = 0
    """How many times in a row the kernel has sent again, or tried to, and got no acknowledgement."""
    unread: int = 0
    """The bytes that have arrived and were not read. For a listener, the connections that it has not accepted."""

    @property
    def local_port(self) -> int | None:
        port = (self.local or "").rpartition(":")[2]
        return int(port) if self.protocol != "unix" and port.isdecimal() else None


class OpenFile(Record, frozen=True):
    kind: FileKind
    path: str
    fd: int | None = None
    inode: int | None = None
    readable: bool = False
    writable: bool = False
    filesystem: str | None = None
    locked: bool = False
    socket: Socket | None = None


class SystemCall(Record, frozen=True):
    name: str
    files: tuple[OpenFile, ...] = ()
    writing: bool = False
    child: int | None = None
    timed: bool | None = None
    expires_s: float | None = None


class LockWait(Record, frozen=True):
    """The lock that a thread is blocked on, as read from the job's memory."""

    kind: LockKind
    address: int
    """For a semaphore shared between processes, its inode."""
    holder: int | None = None
    holder_depth: int | None = None
    """The holder's frame whose `with` took the lock."""
    holder_gone: bool = False
    """An owner is recorded, and it is no thread of this process."""
    holder_task: int | None = None
    """The address of the suspended task whose `with` took the lock."""
    in_generator: bool = False
    """The `with` is in a suspended generator, which the holder has in one of its frames."""
    holder_has_left: bool = False
    """An RLock's owner is in no `with` block of it, and in no code outside the standard library that names release."""


class Handover(Record, frozen=True):
    """The event loop whose task or callback is to set the event or future that a thread waits on."""

    thread: int | None = None
    """The thread that runs the loop. None if no thread does."""
    task: int | None = None
    """The task's address. None while the work is still a callback."""


class ThreadSample(Record, frozen=True):
    """A thread at one instant. `stack`, `native` and `kernel` index `Snapshot.stacks`."""

    index: int = 0
    state: str | None = None
    cpu_s: float | None = None
    system_s: float | None = None
    queued_s: float | None = None
    runs: int | None = None
    io_bytes: int | None = None
    asleep_s: float | None = None
    wchan: str | None = None
    call: SystemCall | None = None
    stack: int | None = None
    native: int | None = None
    kernel: int | None = None
    values: tuple[Value, ...] = ()
    has_gil: bool | None = None
    lock: LockWait | None = None
    serves: tuple[int, ...] | None = None
    """Of the queues, events and locks that other threads wait on, those that this thread's code can wake."""
    written_bytes: int | None = None
    frame_states: tuple[FrameState, ...] | None = None
    """Innermost first. None where they were not read."""
    work: PoolWork | None = None
    timed: bool | None = None
    """Whether its wait has a timeout, as its frames show. Only where the kernel does not show its `call`."""
    timeout_s: float | None = None
    """The `timeout` that the job's code passed to the library. A library that polls shows the kernel a shorter one."""
    handover: Handover | None = None
    woke: bool = False
    """It ran between the reading of its `call` and that of its `stack`."""


class Spot(Record, frozen=True):
    """A place at which a rank's thread was seen, when it was read many times a second."""

    frames: Stack
    """The innermost frame, the callee of the job's own innermost frame, and that frame. Empty for all rarer places."""
    sightings: int
    seconds: float
    own_s: float
    """The part of that time for which the thread ran or slept, and so did not wait for a CPU."""


class Thread(Record, frozen=True):
    samples: tuple[ThreadSample, ...]
    tid: int | None = None
    ident: int | None = None
    name: str | None = None
    os_name: str | None = None
    main: bool = False
    spots: tuple[Spot, ...] = ()


class Await(Record, frozen=True):
    """What a suspended task awaits. Objects and tasks are known by their addresses."""

    future: int | None = None
    subject: int | None = None
    """The lock, queue or event."""
    turn: int | None = None
    """Differs once the same wait has ended and begun again. A future's address may not."""
    tasks: tuple[int, ...] = ()
    """The tasks whose end it awaits."""
    started: tuple[int, ...] = ()
    """The tasks of the task groups that it is inside."""
    holds: tuple[int, ...] = ()
    """The locks and semaphores whose `async with` blocks it is inside."""
    threads: tuple[int, ...] = ()
    """The threads that work on its future."""
    pooled: bool = False
    """Its future wraps an executor's future."""
    child: int | None = None
    timed: bool = False
    left_s: float | None = None
    """The time until its sleep or its nearest timeout ends."""


class TaskSample(Record, frozen=True):
    """An asyncio task at one instant. The last three fields are as a thread's, and are read for a few at each place."""

    index: int = 0
    stack: int | None = None
    awaits: Await | None = None
    """None while it runs, when its stack is that of its thread; and once it has failed."""
    file: OpenFile | None = None
    """The socket or pipe behind the stream that it waits on."""
    connection: OpenFile | None = None
    """The socket behind the arguments that the task was started with, such as a request's connection."""
    values: tuple[Value, ...] = ()
    serves: tuple[int, ...] | None = None
    frame_states: tuple[FrameState, ...] | None = None


class Task(Record, frozen=True):
    address: int
    thread: int
    """The id of the thread that runs its event loop."""
    samples: tuple[TaskSample, ...]
    name: str | None = None
    main: bool = False
    """Its loop runs until it ends."""
    reports_to: int | None = None
    """The future on which another thread may wait for it, as run_coroutine_threadsafe() returns."""
    failure: str | None = None
    """The class of the exception that ended it, and that nobody has retrieved. Its stack is then the traceback."""


class Exit(Record, frozen=True):
    """How a process ended: its exit code, or minus the signal."""

    status: int
    pid: int | None = None


class Raised(Record, frozen=True):
    """An exception in a process's main thread. Its message is never kept."""

    exception: str
    stage: Literal["uncaught", "unwinding", "caught"]
    """While it is unwinding, the thread runs a `finally` or leaves a `with`. Once caught, the thread is in `except`."""
    stack: Stack = ()
    """The innermost part of its traceback."""
    depth: int | None = None
    """The frame that handles it, counted from the outermost."""


class HeldSemaphore(Record, frozen=True):
    inode: int
    holder: int | None = None
    """None where the whole process was searched and does not hold it."""
    bare: bool = False
    """Taken with acquire() and not by `with`, so that any process that shares it may be meant to release it."""


class ProcessSample(Record, frozen=True):
    index: int = 0
    at_s: float | None = None
    state: str | None = None
    resident_bytes: int | None = None
    socket_bytes: int | None = None
    served_bytes: dict[int, int] = {}
    """The part of `socket_bytes` that came from the clients of each TCP port on which it listens."""
    tracer: int | None = None
    frozen: bool = False
    children: tuple[int, ...] | None = None
    semaphores: tuple[HeldSemaphore, ...] = ()
    awaited_file: OpenFile | None = None
    """A lock file that a library polls, which no system call would show."""
    completed_collectives: int | None = None
    """The total over all its process groups. Only a change in it means anything."""
    has_tasks: bool = False
    """Its asyncio tasks were listed in this sample."""
    tasks_left_out: int = 0
    """How many tasks a hurried capture did not follow, because many others wait at the same place."""
    segment_digest: int | None = None
    """A digest of the shared memory through which it passes messages."""
    catches_alarm: bool = False
    """It has a handler for SIGALRM. The kernel does not show whether an alarm is set, or for when."""
    catches_user_signal: bool = False
    """It has a handler for SIGHUP, SIGUSR1 or SIGUSR2, by which daemons are told to act."""
    survives_term: bool = False
    """It handles or ignores SIGTERM."""
    has_other_children: bool = False
    """It has children that were left out of `children` and of the capture, such as hangdoctor itself."""
    stop_signal: int | None = None
    """The signal that stopped it. The kernel forgets that once the parent has asked, as a shell does."""
    background_group: int | None = None
    """Its process group, if it is stopped and another group has its terminal."""
    communicators: tuple[Communicator, ...] | None = None
    """Those of NCCL that were found, which need not be all. A snapshot keeps its first reading and its last two."""


class RankState(Record, frozen=True):
    """A process's place in its job, as read from a library's own state."""

    module: str
    rank: int
    size: int
    address: str | None = None
    """Where it looks for the others."""


class Process(Record, frozen=True):
    pid: int | None = None
    parent: int | None = None
    name: str | None = None
    command: tuple[str, ...] = ()
    user: str | None = None
    age_s: float | None = None
    in_job: bool = True
    forked: bool = False
    """Forked, and has not run a new program since."""
    python: str | None = None
    rank: int | None = None
    """Only where pasted text names it; a live rank is worked out from the environment and the stacks."""
    environment: dict[str, str] | None = None
    libraries: tuple[str, ...] = ()
    files: tuple[OpenFile, ...] = ()
    exit: Exit | None = None
    ended_children: tuple[Exit, ...] = ()
    vanished: bool = False
    """It ended while it was observed."""
    oom_kills: int | None = None
    shm_free_bytes: int | None = None
    samples: tuple[ProcessSample, ...] = ()
    threads: tuple[Thread, ...] = ()
    tasks: tuple[Task, ...] = ()
    pool: PoolMember | None = None
    rank_state: RankState | None = None
    nccl: str | None = None
    """The release of the NCCL that it has loaded, as in "2.27.5"."""
    worker_name: str | None = None
    """What the library that started it calls it, such as ForkPoolWorker-2."""
    worker_number: int | None = None
    """Its number among the workers of one DataLoader or pool, where the name does not have that."""
    main_raised: bool = False
    """Its main code has ended with an exception, and the interpreter shuts down."""
    raised: Raised | None = None
    expected_children: tuple[int, ...] = ()
    """The children that multiprocessing lists as running, by the PIDs that the process knows."""
    inner_pid: int | None = None
    """Its PID in its own PID namespace, if that is not ours."""
