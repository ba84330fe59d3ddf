"""A put() on a full queue is resolved as a get() on an empty one is. What it lacks is a consumer."""

from dataclasses import replace

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.needs import Need

_MIRRORED = {
    "end.starved": "end.undrained",
    "end.feeder_unseen": "end.consumer_unseen",
    "inferred.can_feed": "inferred.can_drain",
    "inferred.may_feed": "inferred.may_drain",
    "inferred.could_send": "inferred.may_drain",
    "inferred.feeders_wait": "inferred.consumers_wait",
    "inferred.senders_wait": "inferred.consumers_wait",
    "inferred.no_feeder": "inferred.no_consumer",
    "inferred.no_feeder_seen": "inferred.no_consumer",
    "inferred.no_sender": "inferred.no_consumer",
}


def _mirrored(found: Fact) -> Fact:
    return found._replace(key=_MIRRORED.get(found.key, found.key))


def for_operation(operation: str, need: Need) -> Need:
    if operation != "put":
        return need
    end = replace(
        need.end, reason=_mirrored(need.end.reason), inferred=need.end.inferred and _mirrored(need.end.inferred)
    )
    edges = tuple(edge._replace(inferred=edge.inferred and _mirrored(edge.inferred)) for edge in need.edges)
    return need._replace(end=end, edges=edges)
