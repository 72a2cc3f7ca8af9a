"""Staged faults, and how a model does on them."""
