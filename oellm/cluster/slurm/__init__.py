"""Slurm itself: its commands, its options and its formats."""
