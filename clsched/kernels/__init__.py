"""From a copy to OpenCL source and launch geometry. Pure: nothing here touches a device."""

from clsched.kernels.families import launches, program_source
from clsched.kernels.layout import Launch, Target

__all__ = ["Launch", "Target", "launches", "program_source"]
