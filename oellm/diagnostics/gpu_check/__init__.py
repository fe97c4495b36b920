"""`gpu-check`: the fast paths against the plain ones, and `train` against stock TorchTitan."""
