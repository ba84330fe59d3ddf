"""What a scheduler lacks for the work that it has not placed."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.model import PoolDemand, PoolResource, PoolStatus

# The status rounds to two decimals.
_ROUNDING = 0.005


class Shortage(NamedTuple):
    resource: str
    said: Fact
    is_lasting: bool
    """The whole cluster has too little, so that no task's end would help."""


def _of_demand(demand: PoolDemand, status: PoolStatus) -> Iterator[Shortage]:
    if demand.strategy == "STRICT_SPREAD" and len(demand.bundles) > status.nodes:
        yield Shortage("nodes", fact("seen.too_few_nodes", wanted=len(demand.bundles), total=status.nodes), True)
    totals: Counter[str] = Counter()
    for bundle in demand.bundles:
        totals.update(bundle)
    work = fact("word.placement_group" if demand.strategy else "word.task_or_actor")
    known = {resource.name: resource for resource in status.resources}
    for name, wanted in totals.items():
        # The status leaves these resources out of its table, whether or not the cluster has them.
        if name.startswith(("node:", "accelerator_type:", "bundle")):
            continue
        resource = known.get(name, PoolResource(name, 0, 0))
        free = resource.reserved if demand.in_group else resource.total - resource.used - resource.reserved
        if wanted > free + _ROUNDING:
            is_lasting, free = wanted > resource.total + _ROUNDING, max(0.0, round(free, 2))
            key = "seen.cluster_lacks" if is_lasting else "seen.resource_taken"
            said = fact(key, work=work, resource=name, wanted=float(wanted), total=resource.total, free=free)
            yield Shortage(name, said, is_lasting)


def worst_shortage(status: PoolStatus) -> Shortage | None:
    shortages = (shortage for demand in status.demands for shortage in _of_demand(demand, status))
    return min(shortages, key=lambda shortage: not shortage.is_lasting, default=None)
