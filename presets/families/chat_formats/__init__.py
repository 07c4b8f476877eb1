"""Layouts that take the place of a model's template, by llama-cpp-python's names."""
