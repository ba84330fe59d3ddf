"""Waits between ranks: collectives, mismatched calls, and the GPU."""
