"""What a watchdog needs of the analysis: the job's step counter, and what its earlier checks add."""
