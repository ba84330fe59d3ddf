"""The base of everything that a capture stores."""

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Plain, immutable data. None always means "not observed", never "absent" or zero."""
