"""Chats that outlast the process."""
