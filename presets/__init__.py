"""Turns messages into the prompt that a model expects."""
