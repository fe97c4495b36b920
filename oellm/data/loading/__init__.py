"""From token files to batches: packing, mixing and the loader."""
