"""The watchdog: when to capture, and what to do about a hang."""
