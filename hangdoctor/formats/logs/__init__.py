"""Lines in a job's or the kernel's log: tracebacks, deaths, Xids and Ray's status."""
