"""Converting other frameworks' checkpoints."""
