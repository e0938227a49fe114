"""What a server holds for its callers: resident tensors, leases, files and shared memory."""
