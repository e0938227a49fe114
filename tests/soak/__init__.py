"""Mixed jobs, each checked against NumPy, with cancellations, deadlines, killed clients and restarts."""
