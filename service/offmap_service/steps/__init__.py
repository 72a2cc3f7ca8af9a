"""Scoring agents' steps."""
