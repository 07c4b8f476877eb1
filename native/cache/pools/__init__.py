"""One pool for each way in which a model keeps its state."""
