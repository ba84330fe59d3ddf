"""A running CPython: its stacks, objects and locks, read without a pause."""
