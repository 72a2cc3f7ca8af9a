"""From a batch of steps to scores."""
