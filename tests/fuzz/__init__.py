"""Generated and malformed requests for every call, for the direct port, and for the web's routes."""
