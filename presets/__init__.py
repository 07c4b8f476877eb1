"""From a chat and a character to a prompt, and from a model's text to a reply."""
