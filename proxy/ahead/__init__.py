"""Guesses a chat's next prompt from its last turns. Text in, text out, and no model."""
