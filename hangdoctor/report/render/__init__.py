"""The forms of the report: the screen, Markdown, HTML, stacks, --explain and `scan`."""
