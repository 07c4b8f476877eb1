"""Runs an embedding model or a reranker, in a process apart from the chat model."""
