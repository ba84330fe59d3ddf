"""Turns facts into sentences, and names threads, calls and lines of code."""
