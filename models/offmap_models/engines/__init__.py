"""Running a model's scoring graph."""
