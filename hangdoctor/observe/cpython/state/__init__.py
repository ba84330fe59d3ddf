"""Digests of all that a loop can reach, which show whether its iterations change anything."""
