"""The parts of a verdict that describe the job: its summary, chain, evidence and environment."""
