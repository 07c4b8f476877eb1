"""Finds out whether a build of llama.cpp computes rightly on this machine."""
