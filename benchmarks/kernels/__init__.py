"""The kernels against a plain device copy, and against whichever peers are installed."""
