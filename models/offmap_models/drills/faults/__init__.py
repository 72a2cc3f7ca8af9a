"""The faults that a drill can stage."""
