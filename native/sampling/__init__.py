"""Picks the next token from a row of logits, and turns tokens into text that is safe to send."""
