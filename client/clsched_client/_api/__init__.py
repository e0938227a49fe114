"""The calls that both clients have, from their arguments to jobs."""
