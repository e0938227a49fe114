"""From a copy to OpenCL source and launch geometry. Pure: nothing here touches a device."""

from clsched.kernels.families import launches, program_source, samples
from clsched.kernels.layout import Launch, Tables, Target

__all__ = ["Launch", "Tables", "Target", "launches", "program_source", "samples"]
