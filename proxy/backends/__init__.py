"""Other servers that run the model."""
