"""Loads a model, and decides where it goes and how its cache may be reused."""
