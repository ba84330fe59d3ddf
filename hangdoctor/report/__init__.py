"""Every sentence, and every form of the report: screen, Markdown, HTML and --explain."""
