"""Score sources for real cameras."""
