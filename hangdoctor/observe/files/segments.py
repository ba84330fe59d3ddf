"""The shared memory through which the ranks of one host pass messages. No counter shows that traffic."""

import contextlib
import zlib

from hangdoctor.knowledge import libraries
from hangdoctor.observe.files.job_files import regular_file
from hangdoctor.observe.memory.reader import Maps

_MOST_BYTES = 16 << 20
_DIGEST_BITS = 0xFFFF


def segment_digest(pid: int, maps: Maps) -> int | None:
    """Return a digest, too short to reveal any content, of the process's own segment: the first that it mapped.

    The segment is read as a file, since reading a mapping would give memory to the pages that were never used.
    """
    if segments := maps.containing(*libraries.texts(lambda library: library.message_segments)):
        # Mappings are made from the top of the address space down.
        with contextlib.suppress(OSError), regular_file(pid, max(segments).path) as file:
            return zlib.crc32(file.read(_MOST_BYTES)) & _DIGEST_BITS
    return None
