"""CI tries every case. Elsewhere the large tests take a fixed sample, which keeps tests/unit quick."""

import itertools
import os

IS_THOROUGH = bool(os.environ.get("CI"))


def combinations(*axes):
    """Return every combination of the axes' values; or outside CI, only so many that each value is tried once."""
    if IS_THOROUGH:
        return list(itertools.product(*axes))
    return list(itertools.islice(zip(*map(itertools.cycle, axes), strict=False), max(map(len, axes))))


def sampled(cases, step):
    """Return all cases; or outside CI, one in `step`."""
    return list(cases)[:: 1 if IS_THOROUGH else step]
