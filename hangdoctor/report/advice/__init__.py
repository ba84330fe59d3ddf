"""What to do next: remedies, safe resets, and what is left to collect."""
