"""One selection of a tensor, as a .npy file or as a picture."""

import contextlib
import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
from aiohttp import web
from numpy.typing import NDArray

from clsched import Index
from clsched.errors import InvalidArgument, brief
from clsched.formats.picture import is_picture, picture_shape, to_bytes
from clsched.limits import MIB, format_size
from clsched.web.image import Image, real_values, where, widened
from clsched.web.replies import Encode, Replies
from clsched_client import Tensor, concatenate

_MOST_BYTES = 64 * MIB
_MOST_PICTURE_VALUES = 1 << 24
_URGENT_BYTES = 32 * MIB  # A selection that reads more than this is bulk work, however small its result.
_SELECTING = "index", "downsample", "method"

_Select = Callable[[Tensor, web.Request], tuple[Tensor, Tensor]]
"""Gives the part that is read, and what is made of it."""


class Selections:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies

    async def npy(self, request: web.Request) -> web.StreamResponse:
        _check_query(request, *_SELECTING)
        return await self._send(request, request.match_info["name"], partial(_selected, widened))

    async def plane(self, request: web.Request) -> web.StreamResponse:
        """For the page, which needs real values. The name is in the query, since a browser would resolve `..`."""
        _check_query(request, *_SELECTING, "name")
        return await self._send(request, request.query.get("name", ""), _for_the_page)

    async def png(self, request: web.Request) -> web.StreamResponse:
        _check_query(request, *_SELECTING, "low", "high")
        low, high = _limit(request, "low"), _limit(request, "high")
        if low is not None and high is not None and low >= high:
            raise InvalidArgument(f"low={low:g} must be less than high={high:g}")
        select, draw = partial(_selected, real_values), partial(_png, low=low, high=high)
        return await self._send(request, request.match_info["name"], select, draw)

    async def _send(
        self, request: web.Request, name: str, select: _Select, draw: Encode | None = None
    ) -> web.StreamResponse:
        async def reply(tensor: Tensor) -> web.StreamResponse:
            part, values = select(tensor, request)
            if values.nbytes > _MOST_BYTES:
                raise _too_large(f"{format_size(values.nbytes)} is over the limit of {format_size(_MOST_BYTES)}")
            values = _as_picture(values) if draw else values
            return await self._replies.send(
                request,
                values,
                draw or _npy,
                nbytes=values.nbytes + (8 * values.size if draw else 0),  # A picture is scaled in float64.
                content_type="image/png" if draw else "application/octet-stream",
                priority="high" if part.nbytes <= _URGENT_BYTES else "normal",
            )

        return await self._replies.about(request, name, reply)


def _check_query(request: web.Request, *known: str) -> None:
    if unknown := [key for key in request.query if key not in known]:
        raise InvalidArgument(f"there is no parameter {brief(unknown[0])}; the parameters are {', '.join(known)}")


def _too_large(cause: str) -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(0, 0, text=f"the selection's {cause}; select less, or read it as Zarr\n")


def indexed(values: Tensor, request: web.Request) -> Tensor:
    return values[Index.parse(request.query.get("index", "")).items]


def _selected(convert: Callable[[Tensor], Tensor], tensor: Tensor, request: web.Request) -> tuple[Tensor, Tensor]:
    part, (factors, method) = indexed(convert(tensor), request), _downsampling(request)
    return part, part if factors is None else part.downsample(factors, method)


def _for_the_page(tensor: Tensor, request: web.Request) -> tuple[Tensor, Tensor]:
    """A value is NaN only if all of its block is. A photograph's clear pixels add nothing to a mean of colours."""
    image, (factors, method) = Image.of(tensor), _downsampling(request)
    part = indexed(image.values, request)
    if factors is None or np.max(factors, initial=1) == 1:
        return part, part
    if method != "mean":
        reduced = part.downsample(factors, method)
        if part.dtype.kind != "f" or method == "stride":
            return part, reduced
        return part, where((part == part).view(np.uint8).downsample(factors, "max") > 0, reduced, np.nan)

    def mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
        if part.dtype.kind == "f":
            is_number = (values == values).astype(values.dtype)
            weights = is_number if weights is None else where(weights == weights, is_number * weights, 0)
        if weights is None:
            return values.downsample(factors)
        return where(weights != 0, values * weights, 0).downsample(factors) / weights.downsample(factors)

    # A mean of integers would be rounded, and sparse counts would vanish.
    numbers, axis = part.astype(np.promote_types(part.dtype, np.float32)), image.channel_axis
    if axis is not None and "alpha" in image.photo_channels and part.shape[axis : axis + 1] == (image.channel_count,):
        colours, alpha = numbers.split([image.colours], axis)
        return part, concatenate([mean(colours, alpha), mean(alpha)], axis)
    return part, mean(numbers)


def _downsampling(request: web.Request) -> tuple[int | list[int] | None, Any]:
    if (text := request.query.get("downsample")) is None:
        if "method" in request.query:
            raise InvalidArgument("method needs downsample, as in downsample=2&method=max")
        return None, None
    try:
        factors = [int(word) for word in text.split(",")]
    except ValueError:
        raise InvalidArgument(f"downsample must be integers, such as 2 or 1,4,4, not {brief(text)}") from None
    return factors[0] if len(factors) == 1 else factors, request.query.get("method", "mean")


def _limit(request: web.Request, key: str) -> float | None:
    if (text := request.query.get(key)) is None:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise InvalidArgument(f"{key} must be a finite number, not {brief(text)}")


def _as_picture(values: Tensor) -> Tensor:
    if not is_picture(values.shape) or values.dtype.kind == "c":
        needs = "a picture needs real values on two axes, and perhaps a third of 3 or 4 colours"
        raise InvalidArgument(f"{needs}, but the selection is {values.dtype}{list(values.shape)}")
    if values.size > _MOST_PICTURE_VALUES:
        raise _too_large(f"{values.size} values are over a picture's limit of {_MOST_PICTURE_VALUES}")
    return values.reshape(picture_shape(values.shape))


def _npy(values: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return file.getvalue()


def _png(values: NDArray[Any], low: float | None, high: float | None) -> bytes:
    PIL.Image.fromarray(to_bytes(values, low, high)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
