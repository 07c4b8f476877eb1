"""The chat page and the status page."""
