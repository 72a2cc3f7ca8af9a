"""Detectors with no world model, for the benchmark to compare with."""
