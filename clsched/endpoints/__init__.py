"""One file for each way in or out. Each follows engine/endpoint.py, and is named in service/decoding.py."""
