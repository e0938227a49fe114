"""Tests on a device, with no server."""
