"""Decides what a prompt reuses. It touches no model."""
