"""Captures of a job on many hosts, through the launchers that clusters already have."""
