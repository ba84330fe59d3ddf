"""The function that the recorder sends to a worker. Only the worker imports the readers, which saves start-up time."""

from collections.abc import Iterator

from hangdoctor.observe.probe.messages import Request, Update
from hangdoctor.system.child_main import Operation


def answer(request: Request) -> Iterator[Update | Operation]:
    from hangdoctor.observe.probe.sampling import sample_process

    return sample_process(request)
