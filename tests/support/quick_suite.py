"""Keeps the quick tests from coming to need more than llama.cpp and a small model."""

# Set before each test.
is_running = False


def refuse(program: str) -> None:
    assert not is_running, f"A test that needs {program} must have the mark slow."
