"""Capture, load, diagnose and save: all that a front end calls."""
