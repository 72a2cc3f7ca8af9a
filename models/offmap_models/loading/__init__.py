"""Opening a model by its name: a folder, a shipped model or the user's own code."""
