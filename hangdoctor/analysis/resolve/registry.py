"""The resolver of each mechanism. A module in this package adds its own with `@resolves`."""

from collections.abc import Callable

from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import Need
from hangdoctor.knowledge.mechanisms import Mechanism

Resolver = Callable[[Job, ThreadNode], Need]
Moving = Callable[[ThreadNode], bool]
"""Returns whether a thread makes progress, and so needs nothing."""

RESOLVERS: dict[Mechanism, Resolver] = {}


def resolves(*mechanisms: Mechanism) -> Callable[[Resolver], Resolver]:
    def register(resolver: Resolver) -> Resolver:
        RESOLVERS.update(dict.fromkeys(mechanisms, resolver))
        return resolver

    return register
