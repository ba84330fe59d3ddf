"""What can be read from a library's frame. Each answer is cached, since a job has few distinct functions."""

import functools

from hangdoctor.knowledge import libraries
from hangdoctor.model import Frame


@functools.lru_cache(maxsize=4096)
def attributes_to_store(file: str, function: str) -> tuple[libraries.AttributeRow, ...]:
    return libraries.rows_for(Frame(function, file), lambda library: library.attribute)


@functools.lru_cache(maxsize=4096)
def waking_calls(file: str, function: str) -> frozenset[str]:
    """Return the methods that wake a thread in this function, if it is a known wait."""
    rows = libraries.rows_for(Frame(function, file), lambda library: library.waker)
    return frozenset(rows[0].calls if rows else ())


@functools.lru_cache(maxsize=4096)
def lock_file_attributes(file: str, function: str) -> tuple[str, ...]:
    """Return the attributes that may hold the path of the lock file, if this function polls for one."""
    rows = libraries.rows_for(Frame(function, file), lambda library: library.lock_file)
    return rows[0].attributes if rows else ()


@functools.lru_cache(maxsize=4096)
def worker_rows(file: str, function: str) -> tuple[libraries.WorkerRow, ...]:
    return libraries.rows_for(Frame(function, file), lambda library: library.worker)
