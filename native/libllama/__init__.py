"""The only package that touches ctypes and libllama."""
