"""Train language models on HPC clusters from one reproducible Apptainer image."""

__version__ = "0.1.0"
