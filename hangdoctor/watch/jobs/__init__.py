"""What is watched: a job's processes, steps and heartbeats, and how its processes are ended."""
