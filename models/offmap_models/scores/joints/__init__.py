"""Scores for each joint or sensor, from small regressions that a few dozen episodes can support."""
