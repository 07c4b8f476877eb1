"""Chats: how they are stored, exchanged and answered."""
