"""Mistakes in a log that reading it does not reveal."""
