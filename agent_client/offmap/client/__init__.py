"""Monitors, their connection to the service, and the latch that holds a halt."""
