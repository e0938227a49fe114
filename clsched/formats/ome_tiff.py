"""OME-TIFF: an XML text that says which page of which file holds each plane of each image.

tifffile reads it too, but it opens the other files itself, and fills in zeros for the planes that it does not find.
"""

import contextlib
import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from clsched.errors import brief
from clsched.formats.disk import File
from clsched.formats.reader import MAX_HEADER_BYTES, FileTensors, Reader, label, own_axis
from clsched.formats.tiff_pages import MAX_PAGES, Page, Pages, Tiff, colours, is_extra
from clsched.images import channel_attrs
from clsched.labels import Axis, axis_through
from clsched.units import conversion, unit_name

NAMESPACE = "clsched"
"""That of the annotation in which the commands keep what OME cannot say, such as a flipped axis."""

_MAX_XML_BYTES = 4 * MAX_HEADER_BYTES
_OWN_UUID = re.compile(r'<(?:\w+:)?OME\b[^<>]*\sUUID="([^"]+)"')
_OTHER_AXES = {"A": "angle", "E": "wavelength", "H": "lifetime", "M": "mosaic", "P": "phase", "R": "tile"}
_MODULO_LETTERS = {"angle": "A", "lambda": "E", "lifetime": "H", "phase": "P", "tile": "R"}


def read_described(contents: FileTensors, tiff: Tiff) -> set[Path]:
    """Gives the files that the images lie in. There are none if the file has no OME text that fits it."""
    text = tiff.library.pages.first.description
    if not text.rstrip().endswith("OME>") or (root := _parse(text)) is None:
        return set()
    if (pointer := root.find("{*}BinaryOnly")) is None:
        data_set = _DataSet(tiff.file, root, tiff)
        return set() if data_set.is_stale(tiff) else data_set.read(contents)
    file = contents.disk.file(tiff.file.path.parent / pointer.attrib["MetadataFile"])
    if file.path.suffix.lower() in (".ome", ".xml"):
        return read_companion(contents, file) | {tiff.file.path}
    tiff = Tiff(file)
    return _DataSet(file, _required(tiff.library.pages.first.description), tiff).read(contents)


def read_companion(contents: FileTensors, file: File) -> set[Path]:
    return _DataSet(file, _required(file.read(_MAX_XML_BYTES).decode()), None).read(contents)


def other_axis(letter: str, letters: str) -> Axis | None:
    """The label for one of tifffile's letters. The samples of a pixel are its channels, unless there are others."""
    return label({"S": "s" if "C" in letters else "c", **_OTHER_AXES}.get(letter))


def _parse(text: str) -> Element | None:
    if len(text) > _MAX_XML_BYTES or "<!ENTITY" in text:
        raise ValueError(f"its OME text defines entities, or is over the limit of {_MAX_XML_BYTES} bytes")
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError:
        return None


def _required(text: str) -> Element:
    if (root := _parse(text)) is None:
        raise ValueError("the OME text that describes it is not XML")
    return root


class _DataSet:
    def __init__(self, file: File, root: Element, tiff: Tiff | None) -> None:
        self._file, self._root = file, root
        self._images = [image for image in root.iterfind("{*}Image") if image.find("{*}Pixels/{*}TiffData") is not None]
        self._annotations = {each.get("ID"): each for each in root.iterfind("{*}StructuredAnnotations/*")}
        links = root.findall(".//{*}TiffData/{*}UUID")
        self._uuids = {file.path.parent / link.get("FileName", ""): link.text for link in links if link.text}
        if tiff and root.get("UUID") not in self._uuids.values():
            self._uuids = {}  # The text is wrong about its own file, so its UUIDs tell nothing.
        self._renamed = file.path.name not in {link.get("FileName") for link in links}
        self._recent = tiff  # Only one file is kept open, since there may be one for each plane.
        self._undescribed: dict[Path, set[int]] = {}  # These pages of each file are no plane of an image so far.

    def is_stale(self, tiff: Tiff) -> bool:
        """Whether a program has resized the picture, and copied the text as it was."""
        first = tiff.library.pages.first
        sizes = [[pixels.get(f"Size{letter}") for letter in "YX"] for pixels in self._root.iterfind(".//{*}Pixels")]
        return not self._images or [str(first.imagelength), str(first.imagewidth)] not in sizes

    def read(self, contents: FileTensors) -> set[Path]:
        images = [image for image in self._images if not self._is_extra(image)] or self._images
        for number, image in enumerate(images):
            contents.add(str(number) if len(images) > 1 else "", self._image, image)
        if not contents.refused:  # The pages of an image that cannot be read are not known.
            self._warn_of_further_pages(contents, [image for image in self._images if image not in images])
        return {self._file.path, *map(self._path, self._root.iterfind(".//{*}TiffData"))}

    def _warn_of_further_pages(self, contents: FileTensors, extras: list[Element]) -> None:
        for run in (run for image in extras for run in image.iterfind("{*}Pixels/{*}TiffData")):
            with contextlib.suppress(KeyError, ValueError):
                start, pages = int(run.get("IFD", 0)), self._undescribed[self._path(run)]
                pages.difference_update(range(start, MAX_PAGES)[: int(run.get("PlaneCount", 1))][: len(pages)])
        for path, numbers in self._undescribed.items():
            if any(self._is_image(path, number) for number in sorted(numbers)):
                contents.warn(f"{brief(path.name)} has pages that the OME text does not describe, which are left out")
                return

    def _is_image(self, path: Path, number: int) -> bool:
        tiff = self._tiff(path)
        with contextlib.suppress(Exception):  # A damaged page that no image needs costs no data.
            return not is_extra(tiff.library.pages[number].aspage())
        return True

    def _is_extra(self, image: Element) -> bool:
        """Whether its name or its first page says that it is a thumbnail or a mask."""
        if image.get("Name", "").lower() == "thumbnail":
            return True
        run = image.findall("{*}Pixels/{*}TiffData")[0]
        with contextlib.suppress(LookupError, ValueError):  # Reading the image names what is wrong with it.
            if len(self._images) > 1 and self._recent and self._recent.file.path == self._path(run):
                return is_extra(self._recent.library.pages[int(run.get("IFD", 0))].keyframe)
        return False

    def _path(self, run: Element) -> Path:
        """A file that the text does not name knows itself by its UUID, so it may be renamed."""
        link = run.find("{*}UUID")
        if link is None or (self._renamed and link.text and link.text == self._root.get("UUID")):
            return self._file.path
        return self._file.path.parent / link.get("FileName", link.text or "")

    def _tiff(self, path: Path) -> Tiff:
        if self._recent is None or self._recent.file.path != path:
            tiff = Tiff(self._file.disk.file(path))
            found = _OWN_UUID.search(tiff.library.pages.first.description)
            # Some writers put the same text in every file, and so the same UUID.
            if found and path in self._uuids and found[1] not in (self._uuids[path], self._root.get("UUID")):
                raise ValueError(f"{tiff.file.name} is not the file that was meant: its UUID is {brief(found[1])}")
            self._recent = tiff
        return self._recent

    def _image(self, image: Element) -> Reader:
        (pixels,) = image.findall("{*}Pixels")
        letters = pixels.attrib["DimensionOrder"][:1:-1]
        sizes = {letter: int(pixels.attrib[f"Size{letter}"]) for letter in letters}
        runs = pixels.findall("{*}TiffData")
        first = self._tiff(self._path(runs[0]))
        kind = first.library.pages[min(int(runs[0].get("IFD", 0)), first.count - 1)]
        if sizes["C"] % kind.samplesperpixel == 0:
            sizes["C"] //= kind.samplesperpixel
        pages = self._planes(runs, sizes)

        parts = [part for letter, size in sizes.items() for part in self._split(image, letter, size) if part[1] != 1]
        parts += zip(kind.axes, kind.shape, strict=True)
        names = "".join(letter for letter, _ in parts)
        shape, attrs = tuple(size for _, size in parts), colours(kind)
        axes = [_axis(pixels, letter, names) for letter in names]
        attrs |= {"name": image.get("Name")} if image.get("Name") else {}
        channels = pixels.findall("{*}Channel")
        named = channel_attrs([channel.get("Name") for channel in channels], list(map(_colour, channels)))
        attrs = attrs | named if len(channels) > 1 else named | attrs
        for note in self._notes(image, NAMESPACE):
            with contextlib.suppress(ValueError, TypeError, LookupError):
                own = json.loads(note.findtext(".//{*}M") or "")
                if [n for n in own["shape"] if n != 1] == [n for n in shape if n != 1]:
                    shape, axes, attrs = tuple(own["shape"]), list(map(own_axis, own["axes"])), own["attrs"]
        return Pages(pages, shape).labelled(axes, attrs)

    def _planes(self, runs: list[Element], sizes: dict[str, int]) -> list[Page]:
        if not 0 < (total := math.prod(sizes.values())) <= MAX_PAGES:
            raise ValueError(f"its {total} planes are not between 1 and the limit of {MAX_PAGES}")
        places: dict[int, tuple[Path, int]] = {}
        pages: dict[int, Page] = {}
        for run in runs:
            tiff, start = self._tiff(self._path(run)), int(run.get("IFD", 0))
            count = int(run.get("PlaneCount", run.get("NumPlanes", 1 if "IFD" in run.attrib else 0))) or tiff.count
            position = [int(run.get(f"First{letter}", 0)) for letter in sizes]
            first = int(np.ravel_multi_index(position, tuple(sizes.values())))
            if (path := tiff.file.path) not in self._undescribed:
                self._undescribed[path] = set(range(tiff.count))
            for plane, number in zip(range(first, total), range(start, min(start + count, tiff.count)), strict=False):
                self._undescribed[path].discard(number)
                if plane not in places:
                    places[plane], pages[plane] = (path, number), tiff.page(tiff.library.pages[number])
                elif places[plane] != (path, number):
                    raise ValueError(f"its OME text gives plane {plane} twice")
        if len(pages) < total:
            raise ValueError(f"it is truncated or incomplete: {total - len(pages)} of its {total} planes are missing")
        if len(set(places.values())) < total:
            raise ValueError(f"its OME text uses one page for several planes of {brief(sizes)}")
        return [pages[plane] for plane in range(total)]

    def _notes(self, image: Element, namespace: str) -> list[Element]:
        notes = [self._annotations.get(link.get("ID")) for link in image.iterfind("{*}AnnotationRef")]
        return [note for note in notes if note is not None and note.get("Namespace", "").endswith(namespace)]

    def _split(self, image: Element, letter: str, size: int) -> list[tuple[str, int]]:
        """OME has five axes, and folds any further one into another."""
        for note in self._notes(image, "modulo"):
            for along in note.iterfind(f".//{{*}}ModuloAlong{letter}"):
                count = len(along.findall("{*}Label"))
                if "Start" in along.attrib:
                    length = float(along.attrib["End"]) - float(along.attrib["Start"])
                    count = round(length / float(along.get("Step", 1))) + 1
                if count > 0 and size % count == 0:
                    return [(letter, size // count), (_MODULO_LETTERS.get(along.get("Type", ""), "Q"), count)]
        return [(letter, size)]


def _colour(channel: Element) -> str | None:
    """OME has RGBA as a signed integer."""
    with contextlib.suppress(KeyError, ValueError):
        return f"{int(channel.attrib['Color']) >> 8 & 0xFFFFFF:06X}"
    return None


def _axis(pixels: Element, letter: str, letters: str) -> Axis | None:
    if letter not in "TCZYX":
        return other_axis(letter, letters)
    field, usual = ("TimeIncrement", "s") if letter == "T" else (f"PhysicalSize{letter}", "um")
    unit = unit_name(pixels.get(f"{field}Unit", usual))
    listed = _listed_positions(pixels, letter, unit) if letter != "C" else {}
    sized = field in pixels.attrib
    axis = label(letter.lower(), pixels.get(field), listed.get(0), unit) if sized else label(letter.lower())
    if axis is None or len({*listed.values()}) < 2:  # Some writers give every plane the position of the stage.
        return axis
    positions = np.array([listed.get(number, math.nan) for number in range(len(listed))])
    for candidate in (axis, axis.sampled(0, -1)) if sized else ():
        if np.allclose(positions, candidate.positions(len(positions)), rtol=0, atol=abs(axis.spacing) / 2):
            return candidate
    return axis_through(axis.name, positions, unit)


def _listed_positions(pixels: Element, letter: str, unit: str | None) -> dict[int, float]:
    """The positions of the planes along an axis, by their numbers. Along x and y, that is just the first one's."""
    # A position with no unit is in the stage's own, which may be anything.
    field, usual = ("DeltaT", "s") if letter == "T" else (f"Position{letter}", None)
    listed = {}
    for plane in pixels.iterfind("{*}Plane"):
        first = all(plane.get(f"The{each}") == "0" for each in "ZCT" if each != letter)
        if first and (factor := conversion(unit_name(plane.get(f"{field}Unit", usual)), unit)):
            with contextlib.suppress(KeyError, ValueError):
                listed[int(plane.get(f"The{letter}", 0))] = float(plane.attrib[field]) * factor
    return listed
