"""Waits inside one process: locks, joins, queues, futures and sleeps, of threads and asyncio tasks."""
