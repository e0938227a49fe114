"""A tensor as viewers need it: with real values, and with a name and a kind for every axis."""

from itertools import chain, count, islice
from typing import Any, NamedTuple, cast

import numpy as np

from clsched import images
from clsched.labels import Attrs
from clsched.units import KINDS, Kind, kinds_of
from clsched_client import Axis, Tensor

_NARROWEST_PHOTO = 31  # This is napari's rule for telling a colour picture from a thin volume.
_RGBA = {"red": "FF0000", "green": "00FF00", "blue": "0000FF", "alpha": "000000"}
_GREY = {"grey": "FFFFFF", "alpha": "000000"}
_INKS = {"cyan": "FF0000", "magenta": "00FF00", "yellow": "0000FF", "black": "FFFFFF"}  # With what each absorbs.


class Image(NamedTuple):
    values: Tensor
    axes: tuple[Axis, ...]
    kinds: tuple[Kind | None, ...]
    """Only a tensor of more than five axes has any that are None."""
    attrs: Attrs

    @staticmethod
    def of(tensor: Tensor) -> "Image":
        """The axes keep their order. A complex tensor gains a last one, for its two parts."""
        values, labels, attrs = real_values(tensor), list(tensor.axes), tensor.attrs
        stated = kinds_of(labels)
        if values.dtype.kind == "c":
            values = values.expand_dims(-1).view(np.finfo(values.dtype).dtype)
            labels, attrs = [*labels, None], {"channels": ["real", "imaginary"]}
            stated = [*(None if kind == "channel" else kind for kind in stated), "channel"]
        kinds = _completed(stated, values.shape)
        return Image(values, _named(labels, kinds), kinds, attrs)

    @property
    def channel_axis(self) -> int | None:
        return self.kinds.index("channel") if "channel" in self.kinds else None

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.values.shape[self.channel_axis]

    @property
    def photo_channels(self) -> dict[str, str]:
        """If it is a photograph, their names and colours. It is one by their names, or else by their lying last."""
        count, photometric = self.channel_count, self.attrs.get("photometric")
        if photometric or count not in (2, 3, 4):
            return _INKS if photometric == "separated" and count == len(_INKS) else {}
        usual = dict(islice((_GREY if count == len(_GREY) else _RGBA).items(), count))
        if any(names := [name.lower() for name, _ in images.channel_labels(self.attrs, count)]):
            return usual if all(name in (word, word[0]) for name, word in zip(names, usual, strict=True)) else {}
        has_colours = isinstance(own := self.attrs.get("channel_colors"), list) and len(own) == count
        return usual if count > len(_GREY) and self.channel_axis == self.values.ndim - 1 and not has_colours else {}

    @property
    def colours(self) -> int:
        """How many of a photograph's channels are colours. One after those is its opacity."""
        return len(self.photo_channels.keys() - {"alpha"})

    def channel(self, number: int | slice) -> Tensor:
        """The values of one or some of its channels, with all of their axes."""
        span = number if isinstance(number, slice) else slice(number, number + 1)
        return self.values if self.channel_axis is None else self.values[*[slice(None)] * self.channel_axis, span]

    def channel_labels(self) -> list[tuple[str, str]]:
        """A name and a colour for each."""
        labels = enumerate(images.channel_labels(self.attrs, self.channel_count))
        return [*self.photo_channels.items()] or [(name or f"channel {n}", colour) for n, (name, colour) in labels]


def can_overlay(shape: tuple[int, ...], image: Image) -> bool:
    """Labels have an image's shape, or that with one channel or with no axis for channels."""
    whole, axis = image.values.shape, image.channel_axis
    return shape == whole or (
        axis is not None and any(shape == (*whole[:axis], *one, *whole[axis + 1 :]) for one in ((), (1,)))
    )


def widened(tensor: Tensor) -> Tensor:
    """NumPy's files and zarr-python know neither bfloat16 nor float8. float32 holds all of their values."""
    return tensor if tensor.dtype.type.__module__ == "numpy" else tensor.astype(np.float32)


def real_values(tensor: Tensor) -> Tensor:
    """What the stored values stand for, in a dtype that a browser can read unless it is complex."""
    if tensor.quantization:
        return tensor.dequantize()
    if tensor.dtype == np.bool_:
        return tensor.view(np.uint8)
    return tensor.astype(np.float32) if tensor.dtype == np.float16 else widened(tensor)


def where(condition: Any, values: Tensor, otherwise: float) -> Tensor:
    return cast("Tensor", np.where(condition, cast("Any", values), otherwise))


def free_name(wanted: str, taken: list[str | None]) -> str:
    return next(name for name in chain([wanted], (f"{wanted}_{n}" for n in count(1))) if name not in taken)


def _completed(stated: list[Kind | None], shape: tuple[int, ...]) -> tuple[Kind | None, ...]:
    """Guesses the missing kinds. No guess rests on the size of axis 0, so that a tensor keeps them as it grows."""
    kinds, backwards = list(stated), range(len(shape))[::-1]

    def offer(axis: int, kind: Kind) -> None:
        if not kinds[axis] and kinds.count(kind) < len(KINDS[kind]):
            kinds[axis] = kind

    if len(shape) > 2 and shape[-1] in (3, 4) and shape[-2] >= _NARROWEST_PHOTO:
        offer(len(shape) - 1, "channel")
    for axis in backwards:
        offer(axis, "space")
    for axis in range(len(shape)):
        offer(axis, "time")
        offer(axis, "channel")
    for axis in backwards:  # A picture needs two axes, even if one of them is time.
        if kinds.count("space") < 2:
            kinds[axis] = "space"
    return tuple(kinds)


def _named(labels: list[Axis | None], kinds: tuple[Kind | None, ...]) -> tuple[Axis, ...]:
    names = [axis.name if axis else None for axis in labels]
    axes: list[Axis] = []
    for number, (axis, kind) in reversed(list(enumerate(zip(labels, kinds, strict=True)))):
        if not axis:
            usual = (name for name in (KINDS[kind] if kind else "") if name not in names)
            axis = Axis(free_name(next(usual, f"dim_{number}"), names))
            names.append(axis.name)
        axes.insert(0, axis)
    return tuple(axes)
