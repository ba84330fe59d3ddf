"""Waits on pipes, sockets, files and message queues."""
