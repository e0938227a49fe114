"""Other libraries' arrays, on the host and on a card."""
