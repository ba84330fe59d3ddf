"""What can be read from a library's frame. Each answer is cached, since a job has few distinct functions."""

import functools

from hangdoctor.knowledge import libraries
from hangdoctor.model import Frame


@functools.lru_cache(maxsize=4096)
def attributes_to_store(file: str, function: str) -> tuple[libraries.AttributeRow, ...]:
    frame = Frame(function, file)
    return tuple(row for row in libraries.rows(lambda library: library.attribute) if row.matches(frame))


@functools.lru_cache(maxsize=4096)
def waking_calls(file: str, function: str) -> frozenset[str]:
    """Return the methods that wake a thread in this function, if it is a known wait."""
    frame, rows = Frame(function, file), libraries.rows(lambda library: library.waker)
    return frozenset(next((row.calls for row in rows if row.matches(frame)), ()))


@functools.lru_cache(maxsize=4096)
def lock_file_attributes(file: str, function: str) -> tuple[str, ...]:
    """Return the attributes that may hold the path of the lock file, if this function polls for one."""
    frame, rows = Frame(function, file), libraries.rows(lambda library: library.lock_file)
    return next((row.attributes for row in rows if row.matches(frame)), ())


@functools.lru_cache(maxsize=4096)
def is_landmark(file: str, function: str) -> bool:
    frame = Frame(function, file)
    return any(row.matches(frame) for library in libraries.built_in() for row in library.landmark)


@functools.lru_cache(maxsize=4096)
def needs_every_rank(file: str, function: str) -> bool:
    frame = Frame(function, file)
    return any(row.matches(frame) for library in libraries.built_in() for row in library.every_rank)
