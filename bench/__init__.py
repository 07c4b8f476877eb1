"""Benchmarks. Run each from the repository root: uv run python -m bench.NAME"""
