"""Measuring: short trials for `tune`, the comparison with stock TorchTitan, and the checks of `gpu-check`."""
