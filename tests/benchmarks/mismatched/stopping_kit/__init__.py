"""A small training library in several modules."""
