"""From a job to its plan: the model's shape, the data, the parallelism and where the run starts. Torch-free."""
