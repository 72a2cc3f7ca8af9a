"""Scores and diagnoses from the errors of a dynamics model."""
