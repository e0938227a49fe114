"""Tests through a server, on a real socket."""
