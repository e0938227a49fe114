"""From a copy to OpenCL source and launch geometry. Pure: nothing here touches a device."""

# mypy: implicit-reexport
# ruff: noqa: F401
from clsched.kernels.families import launches, samples
from clsched.kernels.layout import Launch, Tables, Target
from clsched.kernels.programs import computing_kernels, computing_source, copying_source
