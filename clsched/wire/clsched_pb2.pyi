from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRIORITY_UNSPECIFIED: _ClassVar[Priority]
    PRIORITY_LOW: _ClassVar[Priority]
    PRIORITY_NORMAL: _ClassVar[Priority]
    PRIORITY_HIGH: _ClassVar[Priority]
PRIORITY_UNSPECIFIED: Priority
PRIORITY_LOW: Priority
PRIORITY_NORMAL: Priority
PRIORITY_HIGH: Priority

class TensorInfo(_message.Message):
    __slots__ = ("shape", "dtype", "quantization")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    quantization: Quantization
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ...) -> None: ...

class Quantization(_message.Message):
    __slots__ = ("scales", "zero_points", "axis")
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINTS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    zero_points: _containers.RepeatedScalarFieldContainer[int]
    axis: int
    def __init__(self, scales: _Optional[_Iterable[float]] = ..., zero_points: _Optional[_Iterable[int]] = ..., axis: _Optional[int] = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("name", "spacing", "origin", "unit", "unplaced")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPACING_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    name: str
    spacing: float
    origin: float
    unit: str
    unplaced: bool
    def __init__(self, name: _Optional[str] = ..., spacing: _Optional[float] = ..., origin: _Optional[float] = ..., unit: _Optional[str] = ..., unplaced: bool = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("axes", "attrs")
    AXES_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedCompositeFieldContainer[Axis]
    attrs: str
    def __init__(self, axes: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., attrs: _Optional[str] = ...) -> None: ...

class TensorRef(_message.Message):
    __slots__ = ("id", "name", "server_run")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SERVER_RUN_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    server_run: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., server_run: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("ref", "info", "device", "ttl_seconds", "labels", "revision", "first_id", "generation", "storage", "made_from")
    REF_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    MADE_FROM_FIELD_NUMBER: _ClassVar[int]
    ref: TensorRef
    info: TensorInfo
    device: int
    ttl_seconds: float
    labels: Labels
    revision: int
    first_id: str
    generation: int
    storage: Storage
    made_from: MadeFrom
    def __init__(self, ref: _Optional[_Union[TensorRef, _Mapping]] = ..., info: _Optional[_Union[TensorInfo, _Mapping]] = ..., device: _Optional[int] = ..., ttl_seconds: _Optional[float] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., revision: _Optional[int] = ..., first_id: _Optional[str] = ..., generation: _Optional[int] = ..., storage: _Optional[_Union[Storage, _Mapping]] = ..., made_from: _Optional[_Union[MadeFrom, _Mapping]] = ...) -> None: ...

class MadeFrom(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Storage(_message.Message):
    __slots__ = ("chunk", "run_bytes", "decodes", "layout", "sequential")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RUN_BYTES_FIELD_NUMBER: _ClassVar[int]
    DECODES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SEQUENTIAL_FIELD_NUMBER: _ClassVar[int]
    chunk: _containers.RepeatedScalarFieldContainer[int]
    run_bytes: int
    decodes: bool
    layout: _containers.RepeatedScalarFieldContainer[int]
    sequential: bool
    def __init__(self, chunk: _Optional[_Iterable[int]] = ..., run_bytes: _Optional[int] = ..., decodes: bool = ..., layout: _Optional[_Iterable[int]] = ..., sequential: bool = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "inputs", "nodes", "outputs", "priority", "timeout_seconds", "device", "direct", "traceparent", "progress")
    ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    id: int
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    priority: Priority
    timeout_seconds: float
    device: str
    direct: bool
    traceparent: str
    progress: bool
    def __init__(self, id: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., priority: _Optional[_Union[Priority, str]] = ..., timeout_seconds: _Optional[float] = ..., device: _Optional[str] = ..., direct: bool = ..., traceparent: _Optional[str] = ..., progress: bool = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("resident", "inline", "streamed", "file", "shared", "zeros", "opened", "on_request")
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    ON_REQUEST_FIELD_NUMBER: _ClassVar[int]
    resident: TensorRef
    inline: InlineTensor
    streamed: TensorInfo
    file: FileRef
    shared: SharedTensor
    zeros: Zeros
    opened: FileRef
    on_request: OnRequest
    def __init__(self, resident: _Optional[_Union[TensorRef, _Mapping]] = ..., inline: _Optional[_Union[InlineTensor, _Mapping]] = ..., streamed: _Optional[_Union[TensorInfo, _Mapping]] = ..., file: _Optional[_Union[FileRef, _Mapping]] = ..., shared: _Optional[_Union[SharedTensor, _Mapping]] = ..., zeros: _Optional[_Union[Zeros, _Mapping]] = ..., opened: _Optional[_Union[FileRef, _Mapping]] = ..., on_request: _Optional[_Union[OnRequest, _Mapping]] = ...) -> None: ...

class OnRequest(_message.Message):
    __slots__ = ("lazy", "chunk", "order", "whole")
    LAZY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    lazy: bool
    chunk: _containers.RepeatedScalarFieldContainer[int]
    order: _containers.RepeatedScalarFieldContainer[int]
    whole: bool
    def __init__(self, lazy: bool = ..., chunk: _Optional[_Iterable[int]] = ..., order: _Optional[_Iterable[int]] = ..., whole: bool = ...) -> None: ...

class Zeros(_message.Message):
    __slots__ = ("info", "stored")
    INFO_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    info: TensorInfo
    stored: bool
    def __init__(self, info: _Optional[_Union[TensorInfo, _Mapping]] = ..., stored: bool = ...) -> None: ...

class InlineTensor(_message.Message):
    __slots__ = ("info", "data")
    INFO_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    info: TensorInfo
    data: bytes
    def __init__(self, info: _Optional[_Union[TensorInfo, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class FileRef(_message.Message):
    __slots__ = ("path", "key", "version", "raw")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    path: str
    key: str
    version: str
    raw: bool
    def __init__(self, path: _Optional[str] = ..., key: _Optional[str] = ..., version: _Optional[str] = ..., raw: bool = ...) -> None: ...

class SharedTensor(_message.Message):
    __slots__ = ("info", "place")
    INFO_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    info: TensorInfo
    place: SharedPlace
    def __init__(self, info: _Optional[_Union[TensorInfo, _Mapping]] = ..., place: _Optional[_Union[SharedPlace, _Mapping]] = ...) -> None: ...

class SharedPlace(_message.Message):
    __slots__ = ("region", "offset")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    region: str
    offset: int
    def __init__(self, region: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("value", "keep", "streamed", "shared", "write", "append", "save")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    value: int
    keep: Keep
    streamed: Streamed
    shared: SharedPlace
    write: Write
    append: TensorRef
    save: Save
    def __init__(self, value: _Optional[int] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ..., streamed: _Optional[_Union[Streamed, _Mapping]] = ..., shared: _Optional[_Union[SharedPlace, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., append: _Optional[_Union[TensorRef, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("path", "key", "labels", "replace", "chunks")
    PATH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    path: str
    key: str
    labels: Labels
    replace: bool
    chunks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, path: _Optional[str] = ..., key: _Optional[str] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., replace: bool = ..., chunks: _Optional[_Iterable[int]] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("ref", "starts", "steps")
    REF_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ref: TensorRef
    starts: _containers.RepeatedScalarFieldContainer[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ref: _Optional[_Union[TensorRef, _Mapping]] = ..., starts: _Optional[_Iterable[int]] = ..., steps: _Optional[_Iterable[int]] = ...) -> None: ...

class Streamed(_message.Message):
    __slots__ = ("boxes",)
    BOXES_FIELD_NUMBER: _ClassVar[int]
    boxes: bool
    def __init__(self, boxes: bool = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("id", "name", "replace", "ttl_seconds", "labels")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    replace: bool
    ttl_seconds: float
    labels: Labels
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., replace: bool = ..., ttl_seconds: _Optional[float] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ...) -> None: ...

class JobResult(_message.Message):
    __slots__ = ("outputs", "times")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[OutputResult]
    times: JobTimes
    def __init__(self, outputs: _Optional[_Iterable[_Union[OutputResult, _Mapping]]] = ..., times: _Optional[_Union[JobTimes, _Mapping]] = ...) -> None: ...

class OutputResult(_message.Message):
    __slots__ = ("info", "data", "kept", "notes")
    INFO_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    info: TensorInfo
    data: bytes
    kept: Tensor
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, info: _Optional[_Union[TensorInfo, _Mapping]] = ..., data: _Optional[bytes] = ..., kept: _Optional[_Union[Tensor, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class JobTimes(_message.Message):
    __slots__ = ("queued_seconds", "upload_seconds", "kernel_seconds", "download_seconds")
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queued_seconds: float
    upload_seconds: float
    kernel_seconds: float
    download_seconds: float
    def __init__(self, queued_seconds: _Optional[float] = ..., upload_seconds: _Optional[float] = ..., kernel_seconds: _Optional[float] = ..., download_seconds: _Optional[float] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("operands", "name", "restride", "index", "slice", "strided_slice", "permute", "reshape", "flip", "squeeze", "expand_dims", "broadcast", "tile", "rearrange", "channel_shuffle", "space_to_depth", "depth_to_space", "concatenate", "pad", "take", "patches", "astype", "view", "rescale", "quantize", "dequantize", "min", "max", "sum", "mean", "downsample", "histogram", "elementwise", "var", "std", "argmin", "argmax", "any", "all", "median", "quantile", "bincount", "resample", "resize")
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RESTRIDE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    STRIDED_SLICE_FIELD_NUMBER: _ClassVar[int]
    PERMUTE_FIELD_NUMBER: _ClassVar[int]
    RESHAPE_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    SQUEEZE_FIELD_NUMBER: _ClassVar[int]
    EXPAND_DIMS_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    TILE_FIELD_NUMBER: _ClassVar[int]
    REARRANGE_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SPACE_TO_DEPTH_FIELD_NUMBER: _ClassVar[int]
    DEPTH_TO_SPACE_FIELD_NUMBER: _ClassVar[int]
    CONCATENATE_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    ASTYPE_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    RESCALE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    DEQUANTIZE_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    DOWNSAMPLE_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_FIELD_NUMBER: _ClassVar[int]
    ELEMENTWISE_FIELD_NUMBER: _ClassVar[int]
    VAR_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    ARGMIN_FIELD_NUMBER: _ClassVar[int]
    ARGMAX_FIELD_NUMBER: _ClassVar[int]
    ANY_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    MEDIAN_FIELD_NUMBER: _ClassVar[int]
    QUANTILE_FIELD_NUMBER: _ClassVar[int]
    BINCOUNT_FIELD_NUMBER: _ClassVar[int]
    RESAMPLE_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    operands: _containers.RepeatedScalarFieldContainer[int]
    name: str
    restride: Restride
    index: Index
    slice: Slice
    strided_slice: StridedSlice
    permute: Permute
    reshape: Reshape
    flip: Flip
    squeeze: Squeeze
    expand_dims: ExpandDims
    broadcast: Broadcast
    tile: Tile
    rearrange: Rearrange
    channel_shuffle: ChannelShuffle
    space_to_depth: BlockMove
    depth_to_space: BlockMove
    concatenate: Concatenate
    pad: Pad
    take: Take
    patches: Patches
    astype: ToDtype
    view: ToDtype
    rescale: Rescale
    quantize: Quantize
    dequantize: ToDtype
    min: Reduce
    max: Reduce
    sum: Reduce
    mean: Reduce
    downsample: Downsample
    histogram: Histogram
    elementwise: Elementwise
    var: Reduce
    std: Reduce
    argmin: Reduce
    argmax: Reduce
    any: Reduce
    all: Reduce
    median: Reduce
    quantile: Quantile
    bincount: Bincount
    resample: Resample
    resize: Resize
    def __init__(self, operands: _Optional[_Iterable[int]] = ..., name: _Optional[str] = ..., restride: _Optional[_Union[Restride, _Mapping]] = ..., index: _Optional[_Union[Index, _Mapping]] = ..., slice: _Optional[_Union[Slice, _Mapping]] = ..., strided_slice: _Optional[_Union[StridedSlice, _Mapping]] = ..., permute: _Optional[_Union[Permute, _Mapping]] = ..., reshape: _Optional[_Union[Reshape, _Mapping]] = ..., flip: _Optional[_Union[Flip, _Mapping]] = ..., squeeze: _Optional[_Union[Squeeze, _Mapping]] = ..., expand_dims: _Optional[_Union[ExpandDims, _Mapping]] = ..., broadcast: _Optional[_Union[Broadcast, _Mapping]] = ..., tile: _Optional[_Union[Tile, _Mapping]] = ..., rearrange: _Optional[_Union[Rearrange, _Mapping]] = ..., channel_shuffle: _Optional[_Union[ChannelShuffle, _Mapping]] = ..., space_to_depth: _Optional[_Union[BlockMove, _Mapping]] = ..., depth_to_space: _Optional[_Union[BlockMove, _Mapping]] = ..., concatenate: _Optional[_Union[Concatenate, _Mapping]] = ..., pad: _Optional[_Union[Pad, _Mapping]] = ..., take: _Optional[_Union[Take, _Mapping]] = ..., patches: _Optional[_Union[Patches, _Mapping]] = ..., astype: _Optional[_Union[ToDtype, _Mapping]] = ..., view: _Optional[_Union[ToDtype, _Mapping]] = ..., rescale: _Optional[_Union[Rescale, _Mapping]] = ..., quantize: _Optional[_Union[Quantize, _Mapping]] = ..., dequantize: _Optional[_Union[ToDtype, _Mapping]] = ..., min: _Optional[_Union[Reduce, _Mapping]] = ..., max: _Optional[_Union[Reduce, _Mapping]] = ..., sum: _Optional[_Union[Reduce, _Mapping]] = ..., mean: _Optional[_Union[Reduce, _Mapping]] = ..., downsample: _Optional[_Union[Downsample, _Mapping]] = ..., histogram: _Optional[_Union[Histogram, _Mapping]] = ..., elementwise: _Optional[_Union[Elementwise, _Mapping]] = ..., var: _Optional[_Union[Reduce, _Mapping]] = ..., std: _Optional[_Union[Reduce, _Mapping]] = ..., argmin: _Optional[_Union[Reduce, _Mapping]] = ..., argmax: _Optional[_Union[Reduce, _Mapping]] = ..., any: _Optional[_Union[Reduce, _Mapping]] = ..., all: _Optional[_Union[Reduce, _Mapping]] = ..., median: _Optional[_Union[Reduce, _Mapping]] = ..., quantile: _Optional[_Union[Quantile, _Mapping]] = ..., bincount: _Optional[_Union[Bincount, _Mapping]] = ..., resample: _Optional[_Union[Resample, _Mapping]] = ..., resize: _Optional[_Union[Resize, _Mapping]] = ...) -> None: ...

class Restride(_message.Message):
    __slots__ = ("sizes", "strides", "offset", "shape", "quantization")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    quantization: Quantization
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ...) -> None: ...

class Index(_message.Message):
    __slots__ = ("text", "items")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    text: str
    items: _containers.RepeatedCompositeFieldContainer[IndexItem]
    def __init__(self, text: _Optional[str] = ..., items: _Optional[_Iterable[_Union[IndexItem, _Mapping]]] = ...) -> None: ...

class IndexItem(_message.Message):
    __slots__ = ("position", "range", "new_axis", "ellipsis")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    NEW_AXIS_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
    position: int
    range: Range
    new_axis: bool
    ellipsis: bool
    def __init__(self, position: _Optional[int] = ..., range: _Optional[_Union[Range, _Mapping]] = ..., new_axis: bool = ..., ellipsis: bool = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("start", "stop", "step")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("starts", "ends")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    ends: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, starts: _Optional[_Iterable[int]] = ..., ends: _Optional[_Iterable[int]] = ...) -> None: ...

class StridedSlice(_message.Message):
    __slots__ = ("starts", "ends", "strides", "begin_mask", "end_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    BEGIN_MASK_FIELD_NUMBER: _ClassVar[int]
    END_MASK_FIELD_NUMBER: _ClassVar[int]
    SHRINK_AXIS_MASK_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_MASK_FIELD_NUMBER: _ClassVar[int]
    NEW_AXIS_MASK_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    ends: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    begin_mask: int
    end_mask: int
    shrink_axis_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    def __init__(self, starts: _Optional[_Iterable[int]] = ..., ends: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., begin_mask: _Optional[int] = ..., end_mask: _Optional[int] = ..., shrink_axis_mask: _Optional[int] = ..., ellipsis_mask: _Optional[int] = ..., new_axis_mask: _Optional[int] = ...) -> None: ...

class Permute(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Reshape(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Flip(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Squeeze(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class ExpandDims(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Broadcast(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Tile(_message.Message):
    __slots__ = ("reps",)
    REPS_FIELD_NUMBER: _ClassVar[int]
    reps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, reps: _Optional[_Iterable[int]] = ...) -> None: ...

class Rearrange(_message.Message):
    __slots__ = ("pattern", "sizes")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    sizes: _containers.ScalarMap[str, int]
    def __init__(self, pattern: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ChannelShuffle(_message.Message):
    __slots__ = ("groups", "axis")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    groups: int
    axis: int
    def __init__(self, groups: _Optional[int] = ..., axis: _Optional[int] = ...) -> None: ...

class BlockMove(_message.Message):
    __slots__ = ("block_size", "layout", "mode")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    layout: str
    mode: str
    def __init__(self, block_size: _Optional[int] = ..., layout: _Optional[str] = ..., mode: _Optional[str] = ...) -> None: ...

class Concatenate(_message.Message):
    __slots__ = ("axis",)
    AXIS_FIELD_NUMBER: _ClassVar[int]
    axis: int
    def __init__(self, axis: _Optional[int] = ...) -> None: ...

class Pad(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedCompositeFieldContainer[PadAxis]
    def __init__(self, axes: _Optional[_Iterable[_Union[PadAxis, _Mapping]]] = ...) -> None: ...

class PadAxis(_message.Message):
    __slots__ = ("before", "after", "before_value", "after_value")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_VALUE_FIELD_NUMBER: _ClassVar[int]
    AFTER_VALUE_FIELD_NUMBER: _ClassVar[int]
    before: int
    after: int
    before_value: bytes
    after_value: bytes
    def __init__(self, before: _Optional[int] = ..., after: _Optional[int] = ..., before_value: _Optional[bytes] = ..., after_value: _Optional[bytes] = ...) -> None: ...

class Take(_message.Message):
    __slots__ = ("indices", "axis", "indices_shape")
    INDICES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    INDICES_SHAPE_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    axis: int
    indices_shape: Reshape
    def __init__(self, indices: _Optional[_Iterable[int]] = ..., axis: _Optional[int] = ..., indices_shape: _Optional[_Union[Reshape, _Mapping]] = ...) -> None: ...

class Patches(_message.Message):
    __slots__ = ("origins", "shape", "count", "fill")
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    origins: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    count: int
    fill: Argument
    def __init__(self, origins: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., fill: _Optional[_Union[Argument, _Mapping]] = ...) -> None: ...

class Resample(_message.Message):
    __slots__ = ("matrices", "rows", "shape", "stacked", "which", "order", "edge", "fill", "dtype")
    MATRICES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STACKED_FIELD_NUMBER: _ClassVar[int]
    WHICH_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    EDGE_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    matrices: _containers.RepeatedScalarFieldContainer[float]
    rows: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    stacked: bool
    which: _containers.RepeatedScalarFieldContainer[int]
    order: int
    edge: bool
    fill: Argument
    dtype: str
    def __init__(self, matrices: _Optional[_Iterable[float]] = ..., rows: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., stacked: bool = ..., which: _Optional[_Iterable[int]] = ..., order: _Optional[int] = ..., edge: bool = ..., fill: _Optional[_Union[Argument, _Mapping]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("shape", "order", "dtype")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    order: int
    dtype: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., order: _Optional[int] = ..., dtype: _Optional[str] = ...) -> None: ...

class ToDtype(_message.Message):
    __slots__ = ("dtype",)
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    def __init__(self, dtype: _Optional[str] = ...) -> None: ...

class Rescale(_message.Message):
    __slots__ = ("scales", "offsets", "shape", "dtype")
    SCALES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    offsets: _containers.RepeatedScalarFieldContainer[float]
    shape: Reshape
    dtype: str
    def __init__(self, scales: _Optional[_Iterable[float]] = ..., offsets: _Optional[_Iterable[float]] = ..., shape: _Optional[_Union[Reshape, _Mapping]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Quantize(_message.Message):
    __slots__ = ("quantization", "dtype")
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    quantization: Quantization
    dtype: str
    def __init__(self, quantization: _Optional[_Union[Quantization, _Mapping]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Reduce(_message.Message):
    __slots__ = ("axes", "keepdims", "skip_nan", "ddof")
    AXES_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    SKIP_NAN_FIELD_NUMBER: _ClassVar[int]
    DDOF_FIELD_NUMBER: _ClassVar[int]
    axes: Axes
    keepdims: bool
    skip_nan: bool
    ddof: float
    def __init__(self, axes: _Optional[_Union[Axes, _Mapping]] = ..., keepdims: bool = ..., skip_nan: bool = ..., ddof: _Optional[float] = ...) -> None: ...

class Quantile(_message.Message):
    __slots__ = ("q", "q_shape", "q_dtype", "reduce")
    Q_FIELD_NUMBER: _ClassVar[int]
    Q_SHAPE_FIELD_NUMBER: _ClassVar[int]
    Q_DTYPE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    q: _containers.RepeatedScalarFieldContainer[float]
    q_shape: Reshape
    q_dtype: str
    reduce: Reduce
    def __init__(self, q: _Optional[_Iterable[float]] = ..., q_shape: _Optional[_Union[Reshape, _Mapping]] = ..., q_dtype: _Optional[str] = ..., reduce: _Optional[_Union[Reduce, _Mapping]] = ...) -> None: ...

class Bincount(_message.Message):
    __slots__ = ("length",)
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    length: int
    def __init__(self, length: _Optional[int] = ...) -> None: ...

class Elementwise(_message.Message):
    __slots__ = ("function", "arguments")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    function: str
    arguments: _containers.RepeatedCompositeFieldContainer[Argument]
    def __init__(self, function: _Optional[str] = ..., arguments: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ...) -> None: ...

class Argument(_message.Message):
    __slots__ = ("integer", "large_integer", "huge_integer", "real", "dtype")
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    LARGE_INTEGER_FIELD_NUMBER: _ClassVar[int]
    HUGE_INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    integer: int
    large_integer: int
    huge_integer: float
    real: float
    dtype: str
    def __init__(self, integer: _Optional[int] = ..., large_integer: _Optional[int] = ..., huge_integer: _Optional[float] = ..., real: _Optional[float] = ..., dtype: _Optional[str] = ...) -> None: ...

class Axes(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Downsample(_message.Message):
    __slots__ = ("factors", "method")
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    factors: _containers.RepeatedScalarFieldContainer[int]
    method: str
    def __init__(self, factors: _Optional[_Iterable[int]] = ..., method: _Optional[str] = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("bins", "low", "high", "range_dtype")
    BINS_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    RANGE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    bins: int
    low: float
    high: float
    range_dtype: str
    def __init__(self, bins: _Optional[int] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., range_dtype: _Optional[str] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "server_run", "limits", "lease_seconds", "shared_memory", "state_dir", "device_memory")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVER_RUN_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    STATE_DIR_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    version: str
    server_run: str
    limits: _containers.ScalarMap[str, int]
    lease_seconds: float
    shared_memory: bool
    state_dir: bool
    device_memory: int
    def __init__(self, version: _Optional[str] = ..., server_run: _Optional[str] = ..., limits: _Optional[_Mapping[str, int]] = ..., lease_seconds: _Optional[float] = ..., shared_memory: bool = ..., state_dir: bool = ..., device_memory: _Optional[int] = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesResponse(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "kind", "memory_total", "memory_used", "queued", "launches", "jobs", "bytes_uploaded", "bytes_downloaded", "kernel_seconds", "lost", "memory_cached", "cache_hits", "cache_misses", "cache_evictions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    BYTES_UPLOADED_FIELD_NUMBER: _ClassVar[int]
    BYTES_DOWNLOADED_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MEMORY_CACHED_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_MISSES_FIELD_NUMBER: _ClassVar[int]
    CACHE_EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    memory_total: int
    memory_used: int
    queued: int
    launches: int
    jobs: int
    bytes_uploaded: int
    bytes_downloaded: int
    kernel_seconds: float
    lost: bool
    memory_cached: int
    cache_hits: int
    cache_misses: int
    cache_evictions: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., memory_total: _Optional[int] = ..., memory_used: _Optional[int] = ..., queued: _Optional[int] = ..., launches: _Optional[int] = ..., jobs: _Optional[int] = ..., bytes_uploaded: _Optional[int] = ..., bytes_downloaded: _Optional[int] = ..., kernel_seconds: _Optional[float] = ..., lost: bool = ..., memory_cached: _Optional[int] = ..., cache_hits: _Optional[int] = ..., cache_misses: _Optional[int] = ..., cache_evictions: _Optional[int] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("id", "tenant", "client", "priority", "state", "seconds", "progress", "memory", "tensors", "waiting_for", "device_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    tenant: str
    client: str
    priority: Priority
    state: str
    seconds: float
    progress: float
    memory: int
    tensors: _containers.RepeatedScalarFieldContainer[str]
    waiting_for: str
    device_seconds: float
    def __init__(self, id: _Optional[str] = ..., tenant: _Optional[str] = ..., client: _Optional[str] = ..., priority: _Optional[_Union[Priority, str]] = ..., state: _Optional[str] = ..., seconds: _Optional[float] = ..., progress: _Optional[float] = ..., memory: _Optional[int] = ..., tensors: _Optional[_Iterable[str]] = ..., waiting_for: _Optional[str] = ..., device_seconds: _Optional[float] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTenantsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTenantsResponse(_message.Message):
    __slots__ = ("tenants",)
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.RepeatedCompositeFieldContainer[TenantStatus]
    def __init__(self, tenants: _Optional[_Iterable[_Union[TenantStatus, _Mapping]]] = ...) -> None: ...

class TenantStatus(_message.Message):
    __slots__ = ("name", "weight", "tensors", "memory", "disk_bytes", "jobs", "job_memory", "oldest_job_seconds", "device_seconds", "waiting_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    JOB_MEMORY_FIELD_NUMBER: _ClassVar[int]
    OLDEST_JOB_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: int
    tensors: int
    memory: int
    disk_bytes: int
    jobs: int
    job_memory: int
    oldest_job_seconds: float
    device_seconds: float
    waiting_seconds: float
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[int] = ..., tensors: _Optional[int] = ..., memory: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., jobs: _Optional[int] = ..., job_memory: _Optional[int] = ..., oldest_job_seconds: _Optional[float] = ..., device_seconds: _Optional[float] = ..., waiting_seconds: _Optional[float] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: JobResult
    def __init__(self, result: _Optional[_Union[JobResult, _Mapping]] = ...) -> None: ...

class ValidateRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class ValidateResponse(_message.Message):
    __slots__ = ("outputs", "memory_bytes")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    memory_bytes: int
    def __init__(self, outputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class PipelineRequest(_message.Message):
    __slots__ = ("jobs", "cancel", "deletions")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    DELETIONS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    deletions: _containers.RepeatedCompositeFieldContainer[Deletion]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ..., deletions: _Optional[_Iterable[_Union[Deletion, _Mapping]]] = ...) -> None: ...

class Deletion(_message.Message):
    __slots__ = ("id", "ref")
    ID_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    id: int
    ref: TensorRef
    def __init__(self, id: _Optional[int] = ..., ref: _Optional[_Union[TensorRef, _Mapping]] = ...) -> None: ...

class PipelineResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[JobUpdate]
    def __init__(self, updates: _Optional[_Iterable[_Union[JobUpdate, _Mapping]]] = ...) -> None: ...

class JobUpdate(_message.Message):
    __slots__ = ("job_id", "result", "failure", "started", "wanted", "progress")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    result: JobResult
    failure: Failure
    started: Streamed
    wanted: Wanted
    progress: Progress
    def __init__(self, job_id: _Optional[int] = ..., result: _Optional[_Union[JobResult, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., started: _Optional[_Union[Streamed, _Mapping]] = ..., wanted: _Optional[_Union[Wanted, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("input", "stream", "box")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    input: int
    stream: int
    box: _containers.RepeatedCompositeFieldContainer[Range]
    def __init__(self, input: _Optional[int] = ..., stream: _Optional[int] = ..., box: _Optional[_Iterable[_Union[Range, _Mapping]]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("done", "total")
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    done: int
    total: int
    def __init__(self, done: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    reason: str
    message: str
    def __init__(self, code: _Optional[str] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("data", "input", "offset", "job", "job_id")
    DATA_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    input: int
    offset: int
    job: Job
    job_id: int
    def __init__(self, data: _Optional[bytes] = ..., input: _Optional[int] = ..., offset: _Optional[int] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., job_id: _Optional[int] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: JobResult
    def __init__(self, result: _Optional[_Union[JobResult, _Mapping]] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("job", "job_id")
    JOB_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job: Job
    job_id: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., job_id: _Optional[int] = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("data", "output", "offset", "outputs", "result")
    DATA_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    output: int
    offset: int
    outputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    result: JobResult
    def __init__(self, data: _Optional[bytes] = ..., output: _Optional[int] = ..., offset: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., result: _Optional[_Union[JobResult, _Mapping]] = ...) -> None: ...

class GetTensorRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: TensorRef
    def __init__(self, ref: _Optional[_Union[TensorRef, _Mapping]] = ...) -> None: ...

class GetTensorResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class ListTensorsRequest(_message.Message):
    __slots__ = ("page_token", "prefix")
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    prefix: str
    def __init__(self, page_token: _Optional[str] = ..., prefix: _Optional[str] = ...) -> None: ...

class ListTensorsResponse(_message.Message):
    __slots__ = ("tensors", "next_page_token")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    next_page_token: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("prefix", "id")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    id: str
    def __init__(self, prefix: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("tensors", "keys")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., keys: _Optional[_Iterable[str]] = ...) -> None: ...

class NameTensorsRequest(_message.Message):
    __slots__ = ("namings",)
    NAMINGS_FIELD_NUMBER: _ClassVar[int]
    namings: _containers.RepeatedCompositeFieldContainer[Naming]
    def __init__(self, namings: _Optional[_Iterable[_Union[Naming, _Mapping]]] = ...) -> None: ...

class Naming(_message.Message):
    __slots__ = ("source", "keep")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    source: TensorRef
    keep: Keep
    def __init__(self, source: _Optional[_Union[TensorRef, _Mapping]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ...) -> None: ...

class NameTensorsResponse(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class DeriveTensorsRequest(_message.Message):
    __slots__ = ("derivations",)
    DERIVATIONS_FIELD_NUMBER: _ClassVar[int]
    derivations: _containers.RepeatedCompositeFieldContainer[Derivation]
    def __init__(self, derivations: _Optional[_Iterable[_Union[Derivation, _Mapping]]] = ...) -> None: ...

class Derivation(_message.Message):
    __slots__ = ("inputs", "nodes", "keep")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[TensorRef]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    keep: Keep
    def __init__(self, inputs: _Optional[_Iterable[_Union[TensorRef, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ...) -> None: ...

class Definition(_message.Message):
    __slots__ = ("inputs", "nodes")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, inputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class DeriveTensorsResponse(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class DeleteTensorsRequest(_message.Message):
    __slots__ = ("refs",)
    REFS_FIELD_NUMBER: _ClassVar[int]
    refs: _containers.RepeatedCompositeFieldContainer[TensorRef]
    def __init__(self, refs: _Optional[_Iterable[_Union[TensorRef, _Mapping]]] = ...) -> None: ...

class DeleteTensorsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RenewLeaseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RenewLeaseResponse(_message.Message):
    __slots__ = ("lease_seconds",)
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    lease_seconds: float
    def __init__(self, lease_seconds: _Optional[float] = ...) -> None: ...

class EndLeaseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EndLeaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InspectFileRequest(_message.Message):
    __slots__ = ("path", "raw")
    PATH_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    path: str
    raw: bool
    def __init__(self, path: _Optional[str] = ..., raw: bool = ...) -> None: ...

class InspectFileResponse(_message.Message):
    __slots__ = ("tensors", "version", "left_out")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[FileTensor]
    version: str
    left_out: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensors: _Optional[_Iterable[_Union[FileTensor, _Mapping]]] = ..., version: _Optional[str] = ..., left_out: _Optional[_Iterable[str]] = ...) -> None: ...

class FileTensor(_message.Message):
    __slots__ = ("key", "info", "labels")
    KEY_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    key: str
    info: TensorInfo
    labels: Labels
    def __init__(self, key: _Optional[str] = ..., info: _Optional[_Union[TensorInfo, _Mapping]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ...) -> None: ...

class ShareMemoryRequest(_message.Message):
    __slots__ = ("size", "card_uuid")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CARD_UUID_FIELD_NUMBER: _ClassVar[int]
    size: int
    card_uuid: bytes
    def __init__(self, size: _Optional[int] = ..., card_uuid: _Optional[bytes] = ...) -> None: ...

class ShareMemoryResponse(_message.Message):
    __slots__ = ("region", "ticket", "sockets")
    REGION_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SOCKETS_FIELD_NUMBER: _ClassVar[int]
    region: str
    ticket: bytes
    sockets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, region: _Optional[str] = ..., ticket: _Optional[bytes] = ..., sockets: _Optional[_Iterable[str]] = ...) -> None: ...

class OpenDirectRequest(_message.Message):
    __slots__ = ("priority", "connections", "listener_port")
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    LISTENER_PORT_FIELD_NUMBER: _ClassVar[int]
    priority: Priority
    connections: int
    listener_port: int
    def __init__(self, priority: _Optional[_Union[Priority, str]] = ..., connections: _Optional[int] = ..., listener_port: _Optional[int] = ...) -> None: ...

class OpenDirectResponse(_message.Message):
    __slots__ = ("address", "greeting", "tickets")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    address: str
    greeting: bytes
    tickets: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, address: _Optional[str] = ..., greeting: _Optional[bytes] = ..., tickets: _Optional[_Iterable[bytes]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
