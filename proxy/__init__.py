"""The translation proxy: the APIs, the configured models and the Python API."""
