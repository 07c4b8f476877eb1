"""Builds Tapster as a program that needs no Python."""
