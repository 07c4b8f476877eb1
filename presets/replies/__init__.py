"""Turns a model's text into a reply: reasoning, tool calls and a character's rules."""
