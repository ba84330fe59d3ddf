"""When to check, report, kill and restart. Nothing here reads a clock or a process."""
