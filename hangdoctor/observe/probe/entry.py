"""The function that the recorder sends to a worker. Only the worker imports the readers, which saves start-up time."""

from collections.abc import Iterator

from hangdoctor.observe.probe.messages import Request, Update
from hangdoctor.system.child_main import Operation


def answer(request: Request) -> Iterator[Update | Operation]:
    from hangdoctor.observe.probe.sampling import sample_process

    return sample_process(request)


def forget_processes() -> Iterator[Operation]:
    """Drop what the worker keeps of each process between samples, so that it can serve another capture."""
    from hangdoctor.observe.probe.sampling import forget_all

    yield Operation("closing")
    forget_all()
