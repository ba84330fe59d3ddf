"""Files that lie in memory alone."""

from hangdoctor.system.libc import LIBC, last_error

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """Return a new file's descriptor. A Python built for an old glibc, as conda's is, has no os.memfd_create."""
    if (fd := int(LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise last_error()
    return fd
