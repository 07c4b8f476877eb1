"""Builds a prompt from a chat and a character."""
