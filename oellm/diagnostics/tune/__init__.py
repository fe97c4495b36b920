"""`tune`: short trials that find the fastest micro-batch size, activation checkpointing and sharding."""
