"""The job's variables, which are read only once a verdict calls for them, and what a verdict says of them."""

from typing import Literal

from msgspec import Struct

from hangdoctor.model.record import Record

MODULE = "<module>"
"""The function of a global."""

DecisionKind = Literal["branch", "exit", "loop", "call"]
"""A branch of an `if` or `except`; the code that a `continue`, `break` or `return` cuts short; a loop; a collective."""
Change = Literal["fixed", "rebound", "sum", "counter", "event"]
"""How the source changes a variable: only while setting up; in each iteration; by adding data to it; by counting the
iterations; or by counting or flagging something that happens only under a condition."""
Measure = Literal["value", "length", "batches", "shape", "object"]


class Decision(Record, frozen=True):
    """A statement at which ranks can go different ways. Its file is named without its folder, which hosts may vary."""

    file: str
    line: int
    kind: DecisionKind
    first: int
    last: int
    """The lines that it governs."""
    tests_rank: bool = False
    over_data: bool = False
    """It is a loop over batches."""
    continues: bool = False
    """It is an exit by `continue`, after which the loop goes on."""

    @property
    def ends_an_iteration(self) -> bool:
        """Whether it is an exit from within a loop, which governs that whole loop."""
        return self.kind == "exit" and self.first <= self.line


class Use(Record, frozen=True):
    """A decision that depends on a variable."""

    file: str
    line: int
    distance: int = 0
    """How many assignments, calls or attributes lie between the two. At 0 the decision names the variable."""


class Holding(Record, frozen=True):
    """The processes of one host in which a variable has the same value."""

    measure: Measure
    value: str
    """As Python writes it, since JSON has no `nan`. It is empty for an object of which nothing is measured."""
    pids: tuple[int, ...]


class Variable(Record, frozen=True):
    """A local or a global, or what is reached from it, such as `args.eval_every`."""

    name: str
    function: str
    file: str
    line: int = 0
    """The function's first line, which tells functions of one name apart."""
    change: Change = "fixed"
    uses: tuple[Use, ...] = ()
    holdings: tuple[Holding, ...] = ()

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.name, self.function, self.file, self.line


class Local(Record, frozen=True):
    name: str
    value: str
    """As Python writes it, and cut short."""


class FrameLocals(Record, frozen=True):
    """The short values in one frame, those of its present statement first."""

    function: str
    file: str
    line: int | None
    values: tuple[Local, ...]


class Inspection(Record, frozen=True):
    """One host's answer to an `Inquiry`."""

    decisions: tuple[Decision, ...] = ()
    variables: tuple[Variable, ...] = ()
    frames: tuple[FrameLocals, ...] = ()
    """The culprit's, innermost first."""
    polled_path: str | None = None
    """The path that the last thread of the chain tests in a loop."""


class WantedThread(Struct, frozen=True):
    pid: int
    ident: int
    frames: int
    """How many of its innermost frames to look at. A forked child also has its parent's."""
    task: int | None = None
    """The address of the asyncio task whose frames are meant."""


class Inquiry(Struct, frozen=True):
    """What to read. Every host gets the same one, so a PID may be meant for another host."""

    ranks: tuple[int, ...] | None = ()
    """The PIDs whose variables are to be compared. None stands for the whole job, where the list would be long."""
    most_variables: int = 0
    locals_of: WantedThread | None = None
    poller: WantedThread | None = None


class RankValue(Struct, frozen=True):
    ranks: tuple[int, ...]
    measure: Measure
    value: str


class Difference(Struct, frozen=True):
    """A variable that the ranks do not agree on, as the verdict gives it."""

    name: str
    function: str
    file: str
    line: int
    """The function's first line, or 0 for a global."""
    in_condition: bool
    """It is named in a condition or a loop at which the ranks went different ways."""
    values: tuple[RankValue, ...]
    text: str
