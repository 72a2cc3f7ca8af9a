"""Gradient descent: batches, updates and the loop around them."""
