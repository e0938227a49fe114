"""The scheduler: which job gets memory and queue time, on which device, and the running of it there."""
