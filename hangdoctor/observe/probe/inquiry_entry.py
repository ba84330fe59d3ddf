"""The function that answers an inquiry in a worker. Only that worker imports the readers of variables."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.model.variables import Inquiry, Inspection
from hangdoctor.system.child_main import Operation


def answer(inquiry: Inquiry, job: list[int]) -> Iterator[Inspection | Operation]:
    """Yield ever fuller answers. Only the processes of `job` are read."""
    from hangdoctor.observe.probe import rank_variables, thread_variables
    from hangdoctor.redact.frame_values import inspection_without_secrets

    inspection = Inspection()
    ranks = job if inquiry.ranks is None else sorted(set(job).intersection(inquiry.ranks))
    for message in rank_variables.read_ranks(ranks, inquiry.most_variables) if ranks else ():
        inspection = message if isinstance(message, Inspection) else inspection
        yield message
    readers = (thread_variables.read_polled_path, inquiry.poller), (thread_variables.read_locals, inquiry.locals_of)
    for read, wanted in readers:
        for found in read(wanted) if wanted and wanted.pid in job else ():
            if isinstance(found, Operation):
                yield found
                continue
            inspection = replace(
                inspection, frames=found.frames, polled_path=inspection.polled_path or found.polled_path
            )
            inspection = inspection_without_secrets(inspection, found.named_texts)
            yield inspection
