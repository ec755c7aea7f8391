"""Users' files, read as tables."""
