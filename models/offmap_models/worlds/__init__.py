"""The families of world model."""
