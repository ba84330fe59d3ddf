"""Waits between processes: children, pools, loaders, compilers and services."""
