"""Each benchmark is run as `python -m benchmarks.NAME`, checks its results, and times its baseline too."""
