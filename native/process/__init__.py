"""The engine in a child process, since llama.cpp aborts on errors."""
