"""Reading a job's memory without stopping it: native stacks, lock holders, counters."""
