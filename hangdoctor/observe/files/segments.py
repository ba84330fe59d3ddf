"""The shared memory through which the ranks of one host pass messages. No counter shows that traffic."""

import zlib

from hangdoctor.knowledge import libraries
from hangdoctor.observe.files.job_files import contents
from hangdoctor.observe.memory.reader import Maps

_MOST_BYTES = 16 << 20
_DIGEST_BITS = 0xFFFF


def segment_digest(pid: int, maps: Maps) -> int | None:
    """Return a digest, too short to reveal any content, of the process's own segment: the first that it mapped.

    The segment is read as a file, since reading a mapping would give memory to the pages that were never used.
    """
    segments = maps.containing(*libraries.texts(lambda library: library.message_segments))
    # Mappings are made from the top of the address space down.
    data = contents(pid, max(segments).path, _MOST_BYTES) if segments else b""
    return zlib.crc32(data) & _DIGEST_BITS if data else None
