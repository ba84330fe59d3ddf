"""Which processes belong to a job."""
