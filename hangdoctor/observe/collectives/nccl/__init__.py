"""Reads NCCL's own communicators from a rank's memory, whoever made them. It needs no symbol, query or pause."""
