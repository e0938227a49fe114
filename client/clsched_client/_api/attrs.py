"""The labels that an expression gives to a file, or to a new tensor."""

from typing import Any

from clsched.graph.attrs import still_true
from clsched.graph.expression import Expression, flatten
from clsched.images import Note
from clsched.labels import Labels, attrs_json, checked_axes, parsed_attrs
from clsched_client._interop.chunked import Chunked
from clsched_client._transport.leaves import File, Handle


def labels_for(value: Expression, axes: Any, attrs: Any, note: Note = lambda text: None) -> Labels:
    """The axes and attrs that a caller gave, and in place of None those of the value."""
    rank = None if isinstance(value.source, File) else value.info.ndim
    given = Labels(() if axes is None else checked_axes(axes, rank), "" if attrs is None else attrs_json(attrs))
    return given.over(Labels(value.labels or (), _inherited(value, note) if attrs is None else ""))


def _inherited(value: Expression, note: Note) -> str:
    """Only a bare tensor passes on the attrs that clsched does not understand."""
    if not value.operands:
        return _attrs_of(value)
    if not any(map(_attrs_of, flatten([value]).leaves)):
        return ""
    return attrs_json(attrs) if (attrs := still_true(value, lambda leaf: parsed_attrs(_attrs_of(leaf)), note)) else ""


def _attrs_of(leaf: Expression) -> str:
    source = leaf.source
    return source.attrs if isinstance(source, Handle) else source._attrs if isinstance(source, Chunked) else ""
