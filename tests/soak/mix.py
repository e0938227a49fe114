"""Each kind of job, and how often it is drawn. The weights add up to about 10,000, so 4 means 400 in a million.

A kind is the rarer the more it costs, so that none takes much of the time. Small reads cost least.
"""

from functools import partial

from tests.soak import computing, operating, storing, transfers, web

MIX = {
    "plane": (2400, computing.plane),
    "read": (4200, computing.read),
    "named read": (2000, storing.named_read),
    "graph": (40, computing.graph),
    "put": (50, computing.put),
    "keep": (25, computing.keep),
    "delete": (20, computing.delete),
    "astype": (90, computing.astype),
    "rescale": (80, computing.rescale),
    "quantize": (60, computing.quantize),
    "dequantize": (80, computing.dequantize),
    "view": (80, computing.view),
    **{method: (80, partial(computing.reduce, method)) for method in ("min", "max", "sum", "mean")},
    "downsample": (70, computing.downsample),
    "histogram": (70, computing.histogram),
    "patches": (60, computing.patches),
    "formula": (150, computing.formula),
    "median": (30, computing.median),
    "resample": (60, computing.resample),
    "labels": (12, computing.labels),
    "dicts": (10, computing.dicts),
    "zeros": (10, storing.zeros),
    "write": (12, storing.write),
    "append": (12, storing.append),
    "snapshot": (5, storing.snapshot),
    "group": (3, storing.group),
    "load": (5, partial(storing.from_file, "load")),
    "open": (4, partial(storing.from_file, "open")),
    "load_all": (2, storing.load_all),
    "huge plane": (3, storing.huge_plane),
    "huge scan": (0.5, storing.huge_scan),
    "huge copy": (0.3, storing.huge_copy),
    "save": (3, storing.save),
    "derived": (8, storing.derived),
    "cancel": (2, operating.cancel),
    "backup": (0.5, operating.backup),
    "large, direct": (8, transfers.large_direct),
    "large, gRPC": (4, transfers.large_grpc),
    "new client": (2, transfers.new_client),
    "shared": (150, transfers.shared),
    "cuda": (20, transfers.cuda),
    "web npy": (30, web.npy),
    "web png": (10, web.png),
    "web chunk": (10, web.chunk),
    "web page": (10, web.page),
}
NEVER_INTERRUPTED = {"group"}
