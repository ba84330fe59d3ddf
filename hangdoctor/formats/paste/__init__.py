"""Undoes what terminals, log collectors and forums do to pasted text."""
