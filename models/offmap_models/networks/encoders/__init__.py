"""The first layers of pretrained image encoders, as plain torch modules."""
