"""`offmap demo`."""
