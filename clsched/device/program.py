"""A device's kernels: built once, before the device serves, and never on the request path."""

import warnings

import numpy as np
import pyopencl as cl

from clsched.device.queues import CommandQueue, Event
from clsched.kernels import Launch, Target, program_source

# pyopencl sets typed arguments many times faster. The last is local memory, which only some kernels take.
_ARGUMENT_TYPES = [None, np.int64, None, np.int64, None, np.uint32, np.uint32, np.void, np.void, None]
_CPU_GROUPS_PER_CORE = 8  # enough to even out the cores; each group walks its share of the tiles in order


class Program:
    """Setting arguments and enqueueing are not atomic together, so one thread at a time may launch."""

    def __init__(self, context: cl.Context, target: Target) -> None:
        self.target = target
        self.launches = 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA logs every build
            program = cl.Program(context, program_source(target)).build(["-cl-std=CL1.2"])
        self.kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        for kernel in self.kernels.values():
            kernel.set_scalar_arg_dtypes(_ARGUMENT_TYPES[: kernel.num_args])
        (self._device,) = context.devices
        self._max_groups = _CPU_GROUPS_PER_CORE * self._device.max_compute_units if target.family == "cpu" else 1 << 31

    @property
    def largest_group(self) -> int:
        """The work-group size that every kernel, as compiled, can run with."""
        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return min(int(kernel.get_work_group_info(query, self._device)) for kernel in self.kernels.values())

    def enqueue(
        self,
        queue: CommandQueue,
        launch: Launch,
        units: range,
        src: cl.Buffer | None,
        src_shift: int,
        dst: cl.Buffer | None,
        tables: cl.Buffer | None,
    ) -> Event:
        kernel, group = self.kernels[launch.kernel], self.target.group_size
        scratch = [cl.LocalMemory(launch.local_bytes)] if launch.local_bytes else ()
        kernel.set_args(
            src, launch.src_start + src_shift, dst, launch.dst_start, tables or src,
            units.start, units.stop, launch.grid, launch.fields, *scratch,
        )  # fmt: skip
        self.launches += 1
        groups = min(len(units), self._max_groups)
        return cl.enqueue_nd_range_kernel(queue.raw, kernel, (groups * group,), (group,))
