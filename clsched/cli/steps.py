"""The options that say what `run` and `get` do to a tensor. They apply in the order in which they stand here."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import numpy as np
from typer import Option

from clsched.cli.terminal import note
from clsched.errors import InvalidArgument, brief
from clsched.graph.attrs import followed, still_true
from clsched.images import LABEL_IMAGE
from clsched.labels import Attrs
from clsched.ops import Index
from clsched.ops.slicing import plain_signs
from clsched.tensor import native_dtype
from clsched.units import kind_of
from clsched_client import sync

T = TypeVar("T")

_Text = str | None
_ORDERS = {"linear": 1, "nearest": 0}


@dataclass(frozen=True)
class Steps:
    index: Annotated[_Text, Option(help='A NumPy index, such as "::2, :, ::-1". Applied first.')] = None
    downsample: Annotated[
        _Text, Option(help="Factors, such as 2 or 1,4,4; then perhaps :min, :max, :mode or :stride.")
    ] = None
    resize: Annotated[_Text, Option(help="A size for each axis, such as 64,128,128; then perhaps :nearest.")] = None
    spacing: Annotated[_Text, Option(help="One for each axis of space, or one for all; then perhaps :nearest.")] = None
    min: Annotated[_Text, Option(help="Axes to take the least value along, such as 0 or 1,2; or all.")] = None
    max: Annotated[_Text, Option(help="The same for the greatest value: a maximum projection.")] = None
    sum: Annotated[_Text, Option(help="The same for the sum.")] = None
    mean: Annotated[_Text, Option(help="The same for the mean.")] = None
    window: Annotated[_Text, Option(help="LOW,HIGH: maps that range to all of an integer --dtype, or to 0,1.")] = None
    rescale: Annotated[_Text, Option(help="SCALE or SCALE,OFFSET: x * SCALE + OFFSET.")] = None
    dtype: Annotated[_Text, Option(help="The result's. By default uint8 for --window, float32 for --rescale.")] = None
    histogram: Annotated[_Text, Option(help="BINS,LOW,HIGH: gives the counts.")] = None
    permute: Annotated[_Text, Option(help="Axes, such as 2,0,1.")] = None
    reshape: Annotated[_Text, Option(help="Sizes, such as 8,-1. Applied last.")] = None
    rearrange: Annotated[_Text, Option(help='For the last two, einops: "n (h a) c -> n c h a, a=2".')] = None

    @property
    def computes(self) -> bool:
        """Whether the result has other values than the source."""
        given = (text.strip() for text in (self.downsample, self.resize, self.spacing) if text is not None)
        averages = not all(text.endswith(("stride", "mode", "nearest")) for text in given)
        return averages or self.rescales or (self.min, self.max, self.mean) != (None,) * 3

    @property
    def rescales(self) -> bool:
        """Whether the result's values are on another scale than the source's."""
        return (self.sum, self.window, self.rescale, self.histogram) != (None,) * 4

    def for_attrs(self, attrs: Attrs) -> "Steps":
        """Labels are not averaged, unless a method is named that does."""
        methods = {"downsample": "mode", "resize": "nearest", "spacing": "nearest"} if LABEL_IMAGE in attrs else {}
        given = {name: text for name in methods if (text := getattr(self, name)) is not None and ":" not in text}
        return replace(self, **{name: f"{text}:{methods[name]}" for name, text in given.items()})

    def apply(self, tensor: sync.Tensor) -> sync.Tensor:
        items = Index.parse(self.index or "").items
        return self._arranged(self._converted(self._reduced(self._resampled(tensor[items] if items else tensor))))

    def _resampled(self, tensor: sync.Tensor) -> sync.Tensor:
        if self.downsample is not None:
            text, _, method = self.downsample.partition(":")
            factors: Any = _numbers("--downsample", text, int, "2 or 1,4,4")
            tensor = tensor.downsample(factors[0] if len(factors) == 1 else factors, method.strip() or "mean")  # type: ignore[arg-type]
        dtype = self.dtype if self.dtype and native_dtype(self.dtype).kind == "f" else None  # It keeps the fractions.
        dtype = None if self.rescales else dtype
        if self.resize is not None and self.spacing is not None:
            raise InvalidArgument("give --resize or --spacing, but not both")
        if self.resize is not None:
            text, order = _with_order("--resize", self.resize)
            tensor = tensor.resize(_numbers("--resize", text, int, "64,128,128"), order=order, dtype=dtype)
        if self.spacing is not None:
            text, order = _with_order("--spacing", self.spacing)
            tensor = _spaced(tensor, _numbers("--spacing", text, float, "1 or 2,0.5,0.5"), order, dtype)
        return tensor

    def _reduced(self, tensor: sync.Tensor) -> sync.Tensor:
        given = {name: text for name in ("min", "max", "sum", "mean") if (text := getattr(self, name)) is not None}
        if len(given) > 1:
            raise InvalidArgument("give only one of --min, --max, --sum and --mean")
        for name, text in given.items():
            axes = None if text.strip() == "all" else _numbers(f"--{name}", text, int, "0,2, or all")
            if axes == []:
                raise InvalidArgument(f"--{name} needs axes, such as 0,2, or all")
            tensor = getattr(tensor, name)(axes)
        return tensor

    def _converted(self, tensor: sync.Tensor) -> sync.Tensor:
        if tensor.quantization and (self.window, self.rescale, self.dtype, self.histogram) != (None,) * 4:
            tensor = tensor.dequantize()
        if self.window is not None:
            if self.rescale is not None:
                raise InvalidArgument("give --window or --rescale, but not both")
            low, high = _numbers("--window", self.window, float, "-160,240", (2,))
            if not -np.inf < low < high < np.inf:
                raise InvalidArgument(f"--window: {brief(self.window)} must be two finite numbers in rising order")
            dtype = native_dtype(self.dtype or "uint8")
            least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
            scale = (most - least) / (high - low)
            tensor = tensor.rescale(scale, least - low * scale, dtype=dtype)
        elif self.rescale is not None:
            terms = _numbers("--rescale", self.rescale, float, "0.5,-10", (1, 2))
            tensor = tensor.rescale(*terms, dtype=self.dtype or "float32")
        elif self.dtype is not None:
            tensor = tensor.astype(self.dtype)
        if self.histogram is not None:
            bins, *ends = _numbers("--histogram", self.histogram, float, "256,0,4096", (3,))
            tensor = tensor.histogram(int(bins) if bins.is_integer() else bins, ends)  # type: ignore[arg-type]
        return tensor

    def _arranged(self, tensor: sync.Tensor) -> sync.Tensor:
        if self.rearrange is not None and (self.permute, self.reshape) != (None, None):
            raise InvalidArgument("give --rearrange, or --permute and --reshape, but not both")
        if self.permute is not None:
            tensor = tensor.permute(_numbers("--permute", self.permute, int, "2,0,1"))
        if self.reshape is not None:
            tensor = tensor.reshape(_numbers("--reshape", self.reshape, int, "2,0,1"))
        if self.rearrange is not None:
            pattern, *settings = self.rearrange.split(",")
            sizes = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", setting) for setting in settings]
            if not all(sizes):
                raise InvalidArgument(f"--rearrange: write sizes after the pattern as name=2, not {brief(settings)}")
            tensor = tensor.rearrange(pattern, **{size[1]: int(size[2]) for size in sizes if size})
        return tensor


def attrs_after(attrs: Attrs, result: sync.Tensor) -> Attrs:
    """The attrs of the tensor that the steps were applied to. Those that clsched does not understand are carried."""
    carried = {key: attrs[key] for key in attrs.keys() - followed(attrs).keys()}
    updated = carried | still_true(result._expression, lambda leaf: attrs, note)  # noqa: SLF001
    return {key: updated[key] for key in attrs if key in updated}


def _with_order(option: str, given: str) -> tuple[str, int]:
    text, _, method = given.partition(":")
    if (order := _ORDERS.get(method.strip() or "linear")) is None:
        raise InvalidArgument(f"{option}: the method must be {' or '.join(_ORDERS)}, not {brief(method)}")
    return text, order


def _spaced(tensor: sync.Tensor, spacings: list[float], order: int, dtype: _Text) -> sync.Tensor:
    """The spacings are exact. So the extent changes by up to half a sample, and keeps its centre."""
    placed = {n: axis for n, axis in enumerate(tensor.axes) if axis and axis.placed and kind_of(axis) == "space"}
    if not 1 <= len(placed) <= 3:
        raise InvalidArgument(f"--spacing needs 1 to 3 axes of space with positions, not {len(placed)}; use --resize")
    if len(spacings) not in (1, len(placed)) or not all(0 < each < np.inf for each in spacings):
        names = ", ".join(axis.name for axis in placed.values())
        raise InvalidArgument(f"--spacing needs one positive number, or one for each of {brief(names)}")
    if len(spacings) == 1 and len(units := {axis.unit for axis in placed.values()}) > 1:
        raise InvalidArgument(f"--spacing: the axes have different units, {brief(units)}; give a number for each")
    old = np.array([tensor.shape[n] for n in placed])
    with np.errstate(over="ignore"):
        steps = np.divide(spacings, [abs(axis.spacing) for axis in placed.values()])
        new = np.rint(old / steps).clip(1, 2.0**62)
    matrix = np.column_stack([np.diag(steps), (old - 1 - (new - 1) * steps) / 2])
    axes = [*(n for n in range(tensor.ndim) if n not in placed), *placed]
    resampled = tensor.permute(axes).resample(matrix, new.astype(int).tolist(), order=order, mode="edge", dtype=dtype)
    return resampled.permute(np.argsort(axes).tolist())


def _numbers(option: str, text: str, kind: Callable[[str], T], example: str, counts: tuple[int, ...] = ()) -> list[T]:
    try:
        numbers = [kind(word) for word in plain_signs(text).strip("()[] ").replace(",", " ").split()]
    except ValueError:
        what = "integers" if kind is int else "numbers"
        raise InvalidArgument(f"{option}: {brief(text)} is not a list of {what}, such as {example}") from None
    if counts and len(numbers) not in counts:
        allowed = " or ".join(map(str, counts))
        raise InvalidArgument(f"{option}: {brief(text)} must be {allowed} numbers, as in {example}")
    return numbers
