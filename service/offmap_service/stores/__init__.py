"""Where halts are kept."""
