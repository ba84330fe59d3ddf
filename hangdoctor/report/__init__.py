"""Shows a verdict. In every form, the job's text stays text."""
