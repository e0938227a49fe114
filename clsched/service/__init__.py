"""The gRPC server: authentication, the calls, health and metrics."""
