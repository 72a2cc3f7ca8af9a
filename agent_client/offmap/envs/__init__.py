"""Gymnasium wrappers that monitor or record."""
