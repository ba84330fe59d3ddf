"""Digests of all that a loop can reach, which show whether its rounds change anything."""
