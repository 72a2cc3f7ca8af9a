"""A replica's view of the store."""
