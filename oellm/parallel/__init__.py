"""Splitting a model and its batches among ranks: meshes, FSDP, and tensor, expert and pipeline parallelism."""
