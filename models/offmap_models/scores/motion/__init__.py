"""Score sources for how a rendered picture looks and moves, which need no world model."""
