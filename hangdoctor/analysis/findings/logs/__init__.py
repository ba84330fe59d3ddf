"""What a job's logs say: known lines, the first failure, and how the log ends."""
