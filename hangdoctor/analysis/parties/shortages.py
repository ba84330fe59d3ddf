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


def _of_resource(demand: PoolDemand, resource: PoolResource, wanted: float) -> Shortage | None:
    free = resource.reserved if demand.in_group else resource.total - resource.used - resource.reserved
    if wanted <= free + _ROUNDING:
        return None
    is_lasting = wanted > resource.total + _ROUNDING
    said = fact(
        "seen.cluster_lacks" if is_lasting else "seen.resource_taken",
        work=fact("word.placement_group" if demand.strategy else "word.task_or_actor"),
        resource=resource.name,
        wanted=wanted,
        total=resource.total,
        free=max(0.0, round(free, 2)),
    )
    return Shortage(resource.name, said, is_lasting)


def _of_demand(demand: PoolDemand, status: PoolStatus) -> Iterator[Shortage | None]:
    if demand.strategy == "STRICT_SPREAD" and len(demand.bundles) > status.nodes:
        yield Shortage("nodes", fact("seen.too_few_nodes", wanted=len(demand.bundles), total=status.nodes), True)
    wanted: Counter[str] = Counter()
    for bundle in demand.bundles:
        wanted.update(bundle)
    known = {resource.name: resource for resource in status.resources}
    for name, amount in wanted.items():
        # The status leaves these resources out of its table, whether or not the cluster has them.
        if not name.startswith(("node:", "accelerator_type:", "bundle")):
            yield _of_resource(demand, known.get(name, PoolResource(name, 0, 0)), float(amount))


def worst_shortage(status: PoolStatus) -> Shortage | None:
    shortages = filter(None, (shortage for demand in status.demands for shortage in _of_demand(demand, status)))
    return min(shortages, key=lambda shortage: not shortage.is_lasting, default=None)
