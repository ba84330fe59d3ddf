"""The job's own files: source code and logs."""
