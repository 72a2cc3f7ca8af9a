"""One running service and its parts."""
