"""Starts a watchdog together with its job: `hangdoctor run`, and `Watchdog` in the job's own code."""
