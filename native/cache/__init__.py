"""Keeps evaluated text in the KV pool, in RAM and on disk, and reuses it."""
