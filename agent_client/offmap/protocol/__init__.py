"""What the client and the service exchange and store."""
