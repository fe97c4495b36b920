"""Checks and measurements that a user asks for: `doctor`, `gpu-check`, `tune` and `reproduce`."""
