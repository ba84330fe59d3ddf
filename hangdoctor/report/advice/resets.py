"""Which GPU a command may name, and what must come before a reset, so that advice spares other people's jobs."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.catalog import xid_meanings
from hangdoctor.model import Gpu


def _values(fact: Fact, name: str) -> Iterator[object]:
    """Yield each value of that name, in the fact and in the facts within it."""
    for key, value in fact.values.items():
        if isinstance(value, Fact):
            yield from _values(value, name)
        elif key == name:
            yield value


def blamed_gpu(analysis: Analysis) -> Gpu | None:
    """Return the GPU that the deciding finding names. The culprit's GPU is no substitute: it may use several."""
    if analysis.deciding is None:
        return None
    index = next(_values(analysis.deciding.fact, "index"), None)
    hosts = (host for host in analysis.job.hosts if host.snapshot.host == analysis.conclusion.culprit.host)
    gpus = [gpu for host in hosts for gpu in host.gpus if gpu.index == index]
    return gpus[0] if len(gpus) == 1 else None


def asks_for_a_reset(finding: Finding) -> bool:
    """Return whether the finding is of an Xid that a restart of the job does not clear."""
    codes = (code for code in _values(finding.fact, "code") if isinstance(code, int))
    meanings = filter(None, map(xid_meanings().get, codes))
    return finding.cause == "gpu_fault" and any(not meaning.contained for meaning in meanings)
