"""Tensors over HTTP: as Zarr, as OME-Zarr, and on a page. It only reads, and only through the public client."""

from clsched.web.app import serve

__all__ = ["serve"]
