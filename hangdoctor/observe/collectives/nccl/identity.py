"""The run of fields that says which communicator this is, and which rank of it. It is the same from 2.21 to 2.32."""

import struct
from typing import NamedTuple

_MOST_RANKS, _MOST_DEVICES = 1 << 20, 256
# Compute capabilities 3.5 to 20.0.
CAPABILITIES = range(35, 201)

FORMAT = struct.Struct("<Q8IQ128xI")
RANK_AT, CAPABILITY_AT = 8, 24


class Identity(NamedTuple):
    hash: int
    rank: int
    size: int
    device: int
    nvml_device: int
    capability: int
    least_capability: int
    most_capability: int
    padding: int
    bus: int
    architecture: int

    @property
    def is_forming(self) -> bool:
        """Return whether it has yet to learn the other ranks' capabilities, which it does once all have met."""
        return self.least_capability == self.most_capability == 0

    def is_plausible(self) -> bool:
        own_architecture = 10 * self.capability
        if self.is_forming:
            agrees = self.architecture in (0, own_architecture)
        else:
            in_order = self.least_capability <= self.capability <= self.most_capability < CAPABILITIES.stop
            agrees = in_order and self.architecture == own_architecture
        checks = (
            agrees,
            self.capability in CAPABILITIES,
            self.rank < self.size <= _MOST_RANKS,
            max(self.device, self.nvml_device) < _MOST_DEVICES,
            self.bus > 0,
            self.padding == 0,
        )
        return all(checks)
