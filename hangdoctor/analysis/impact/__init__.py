"""What a hang costs: the requests that it holds up, the unsaved work, and what a kill or a timeout would end."""
