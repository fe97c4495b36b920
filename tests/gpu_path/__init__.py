"""The trainer's GPU path, run without a GPU. See "The GPU path" in docs/development.md."""
