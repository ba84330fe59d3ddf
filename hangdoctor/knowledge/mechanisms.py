"""The ways in which a thread can wait, and the traits that the analysis reasons from. Labels are for people only."""

from typing import Literal, NamedTuple

from hangdoctor.model import WaitsIn

Mechanism = str
"""A key of MECHANISMS."""

# In the comments on traits, "it" is the waiting thread.
MechanismTrait = Literal[
    "communicates",  # in a rank, the thread may be waiting for the other ranks
    "collective",  # the thread is certainly waiting for the other ranks
    "delegates",  # another thread may do the real waiting
    "fed",  # with no timeout, it wakes only when it is given something
    "has_holder",  # it waits for something that another party has taken
    "mutex",  # it waits for something that another thread of its process has taken
    "awaits_work",  # it waits for another party to finish
    "names_party",  # whom it waits for holds even if it has a timeout
    "rearms",  # at a timeout it waits again, inside its library
    "runs",  # it is on a CPU
    "halted",  # it cannot run
    "spins",  # it waits on a CPU, so only its native stack shows that it waits
    "leaves",  # the rank has done with the others, and waits for them to be done too
    "moves_data",
]
RowTrait = Literal[
    "any_result",  # the first of several results ends the wait
    "counted",  # a semaphore, which several threads may hold
    "cuda",  # a wait for the GPU itself, and not for a framework's executor
    "event",  # an Event, on which a main thread may park and a loop may pause
    "from_source",  # only the text of the source line suggests the wait
    "guessed",  # it may be computing, and not waiting
    "hidden",  # it may be waiting for any collective
    "internal",  # it serves its own program, and not clients
    "listens",  # it waits for clients
    "named_pipe",
    "polls",  # its library asks again and again, so its traffic and its wake-ups say nothing
    "proxy",  # the object lives in a manager's process
    "reads_body",  # it waits for the body of the request that it handles
    "regex",
    "relayed",  # an event loop in another thread passes the call on
    "remote",  # the result may be computed on another host
    "shared",  # the lock is shared between processes
    "signal",  # a pool's lock, event or queue, and not a result
    "spent",  # what it waits for has come already, and another reader has taken it
    "starts",  # it waits for a thread to begin, and not to end
    "subscribes",  # its peer sends only when there is work, as a broker does
    "turn",  # the lock only says whose turn it is to wait for the next item
    "whole_pool",  # it waits for all the work of a pool, whichever task it names
]
Trait = MechanismTrait | RowTrait


class Spec(NamedTuple):
    waits_in: WaitsIn
    traits: tuple[MechanismTrait, ...] = ()


# Each mechanism has a resolver in analysis/resolve/.
MECHANISMS: dict[Mechanism, Spec] = {
    "collective": Spec("collective", ("communicates", "collective", "fed", "names_party", "rearms")),
    "rendezvous": Spec("collective", ("communicates", "collective", "names_party", "rearms")),
    "mpi": Spec("collective", ("communicates", "collective", "names_party", "rearms", "spins")),
    "finalize": Spec("collective", ("leaves", "names_party", "rearms")),
    "transfer": Spec("none", ("runs", "moves_data")),
    "pipeline": Spec("dataloader", ("names_party", "rearms")),
    "helper": Spec("subprocess", ("names_party", "rearms")),
    "backward": Spec("gpu", ("communicates", "fed", "names_party", "rearms")),
    "gpu": Spec("gpu", ("communicates", "names_party", "rearms")),
    "driver": Spec("gpu", ("rearms",)),
    "dataloader": Spec("dataloader", ("names_party", "rearms")),
    "lock": Spec("threading", ("has_holder", "mutex", "fed")),
    "gil": Spec("threading", ("has_holder", "mutex", "names_party", "rearms")),
    "join": Spec("threading", ("awaits_work", "delegates", "fed", "names_party")),
    "queue": Spec("threading", ("delegates", "fed")),
    "future": Spec("threading", ("awaits_work", "delegates", "fed", "names_party")),
    "fork_unsafe": Spec("threading", ("rearms",)),
    "futex": Spec("threading", ("delegates", "rearms")),
    "child": Spec("subprocess", ("fed", "names_party")),
    "pool": Spec("subprocess", ("awaits_work", "fed", "names_party")),
    "cluster": Spec("subprocess", ("awaits_work", "names_party", "rearms")),
    "channel": Spec("subprocess", ("fed",)),
    "pipe_read": Spec("io", ("fed",)),
    "pipe_write": Spec("io", ("fed",)),
    "socket": Spec("io", ("fed",)),
    "message": Spec("io", ("fed",)),
    "reply": Spec("io", ("rearms",)),
    "event_loop": Spec("io", ("delegates",)),
    "storage": Spec("io", ("fed",)),
    "file_lock": Spec("io", ("has_holder",)),
    "prompt": Spec("io"),
    "sleep": Spec("none", ("fed",)),
    "idle": Spec("none", ("rearms",)),
    "stopped": Spec("none", ("halted",)),
    "dead": Spec("none", ("halted",)),
    "spin": Spec("none", ("runs",)),
    "running": Spec("none", ("runs",)),
    "unseen": Spec("none", ("delegates", "rearms")),
}
