"""Other tools' output, turned into records. Every parser is linear in its input and never raises on bad text."""
