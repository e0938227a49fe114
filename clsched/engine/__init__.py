"""A job's whole life, with no protobuf or gRPC: `Engine.submit` takes a `JobSpec`, and gives a `Job`.

Start with job.py, which says who owns what at each moment. The engine knows two protocols, and no endpoint.
"""
