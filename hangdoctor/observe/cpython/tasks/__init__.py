"""asyncio's tasks: which there are, where each is suspended, and what it awaits."""
