"""Waits between processes: pools, loaders, compilers and services."""
