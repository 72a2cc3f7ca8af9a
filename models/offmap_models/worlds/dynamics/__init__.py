"""A small probabilistic model of how vector observations change in one step."""
