"""From a capture to a conclusion, with no words. Nothing here reads a clock, a file of the job's or a process."""
