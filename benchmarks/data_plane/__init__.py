"""The wire and shared memory, each beside its baseline."""
