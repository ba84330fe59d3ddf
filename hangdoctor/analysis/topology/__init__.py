"""Ranks, groups, entries and requests."""
