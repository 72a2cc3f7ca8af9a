"""Logs that are one flat run of rows and declare nothing: tables, and plain arrays in an `.npz`."""
