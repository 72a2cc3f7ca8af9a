"""The routes that take agents' steps."""
