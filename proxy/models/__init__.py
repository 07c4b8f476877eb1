"""Finds, converts, loads and swaps the configured models."""
