"""Turns what people paste into a capture, with no invented PIDs or clocks."""
