"""OME-Zarr's metadata: the labels of an image's levels. Versions 0.1 to 0.6 are read, and 0.5 is written."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clsched.formats.reader import FileTensors, joined, label, unplaced
from clsched.images import LABEL_IMAGE, channel_attrs
from clsched.labels import Axis, fitting_attrs
from clsched.units import KINDS, Kind, kind_of, unit_name

Json = dict[str, Any]

BAD_LABELS = LookupError, TypeError, ValueError, AttributeError  # They cost no data.
MOST_LISTED_CHANNELS = 1024

_WINDOW = "min", "max", "start", "end"


def image_metadata(levels: Mapping[str, Sequence[Axis]], kinds: Sequence[Kind | None], **fields: object) -> Json:
    """A group's attribute `ome`. `levels` has the labels of each array by its path, the finest first."""
    axes = [
        {key: value for key, value in (("name", axis.name), ("type", kind), ("unit", unit_name(axis.unit))) if value}
        for axis, kind in zip(next(iter(levels.values())), kinds, strict=True)
    ]
    datasets = []
    for path, labels in levels.items():
        terms = {"scale": [axis.spacing for axis in labels], "translation": [axis.origin for axis in labels]}
        datasets.append({"path": path, "coordinateTransformations": [{"type": t, t: terms[t]} for t in terms]})
    return {"version": "0.5", "multiscales": [fields | {"axes": axes, "datasets": datasets}]}


def channels_metadata(labels: Sequence[tuple[str, str]], windows: Sequence[Sequence[float]]) -> Json:
    """An image's attribute `omero`. A label is a name and a colour, and a window the range and then the contrast."""
    channels = [
        {"color": colour, "active": True, "window": dict(zip(_WINDOW, window, strict=True))}
        | ({"label": name} if name else {})
        for (name, colour), window in zip(labels, itertools.cycle(windows))
    ]
    return {"channels": channels, "rdefs": {"model": "color" if len(channels) > 1 else "greyscale"}}


def label_levels(contents: FileTensors, group: str, group_attrs: Json) -> list[str]:
    """Gives the keys of the levels of a group's image, the finest first."""
    keys, attrs, ome = [], Json(), group_attrs.get("ome", group_attrs)
    with contextlib.suppress(*BAD_LABELS):
        attrs = channel_attrs(*([each.get(key) for each in ome["omero"]["channels"]] for key in ("label", "color")))
    if LABEL_IMAGE in ome:  # Its lists of colours and properties may be too long for attrs.
        attrs |= {LABEL_IMAGE: {}} | fitting_attrs({LABEL_IMAGE: ome[LABEL_IMAGE]}, attrs)
    for image in ome["multiscales"]:
        for level in image["datasets"]:
            keys.append(key := contents.resolve(joined(group, level["path"])))
            contents.expect(key, "the OME metadata")
            if reader := contents.readers.get(key):
                with contextlib.suppress(*BAD_LABELS):
                    axes, steps = _placement(image, level)
                    reader.labelled([_axis(axis, number, steps) for number, axis in enumerate(axes)], attrs)
    return keys


def _placement(image: Json, level: Json) -> tuple[list[Json], list[Json]]:
    """A level's axes, and the steps from its indices to positions along those."""
    steps = list(level.get("coordinateTransformations", []))
    if systems := image.get("coordinateSystems"):  # From 0.6 on, the image's own steps lead on to other systems.
        output = steps[0].get("output") if steps else None
        name = output.get("name") if isinstance(output, dict) else output
        axes = next((system for system in systems if system.get("name") == name), systems[0])["axes"]
        steps = steps[:1]
    else:
        axes = image.get("axes", "tczyx")
        steps += image.get("coordinateTransformations", [])
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes], list(_flattened(steps))


def _flattened(steps: list[Json]) -> Iterator[Json]:
    for step in steps:
        yield from _flattened(step["transformations"]) if step.get("type") == "sequence" else [step]


def _axis(axis: Json, number: int, steps: list[Json]) -> Axis | None:
    name, unit = axis["name"], axis.get("unit")
    # A label has no type, so its name must tell.
    if (kind := axis.get("type")) in ("time", "channel") and kind_of(label(name, unit=unit)) != kind:
        name = KINDS[kind]
    spacing, origin = 1.0, 0.0
    for step in steps:
        if (terms := _along(step, number)) is None:
            return unplaced(name)
        spacing, origin = spacing * terms[0], origin * terms[0] + terms[1]
    return label(name, spacing, origin, unit)


def _along(step: Json, number: int) -> tuple[float, float] | None:
    """A step's scale and translation along one axis. It has none if it mixes axes, or keeps its numbers elsewhere."""
    if "affine" in step:
        *factors, shift = step["affine"][number]
        return None if np.delete(factors, number).any() else (factors[number], shift)
    if not step.keys() & {"scale", "translation"} and step.get("type") != "identity":
        return None
    scale, shift = step.get("scale"), step.get("translation")
    return scale[number] if scale else 1, shift[number] if shift else 0
