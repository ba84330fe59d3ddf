"""When to check, report and kill. Nothing here reads a clock or a process."""
