"""The GPUs and their driver."""
