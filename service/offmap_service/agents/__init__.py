"""The agents on this replica."""
