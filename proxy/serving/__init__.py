"""The service that the APIs, the chat page and the Python API all call."""
