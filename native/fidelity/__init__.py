"""Measures how far spliced replies are from exact ones, and decides what follows from that."""
