"""Raising and clearing halts, and keeping their evidence."""
