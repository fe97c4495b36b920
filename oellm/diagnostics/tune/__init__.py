"""`tune`: short trials that find the fastest micro-batch size, activation checkpointing, sharding and CUDA graph."""
