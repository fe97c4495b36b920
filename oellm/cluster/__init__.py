"""Clusters: their profiles, their images, and jobs on their Slurm. Nothing here imports torch."""
