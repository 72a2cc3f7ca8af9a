"""The detector, and running it on live or logged steps."""
