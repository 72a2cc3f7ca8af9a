"""The layers that world models are built from."""
