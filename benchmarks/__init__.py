"""Benchmarks. Each is run as `python -m benchmarks.NAME`, checks its results, and times its baseline in the same run."""
