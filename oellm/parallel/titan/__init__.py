"""Every workaround for TorchTitan 0.2.1. Import this package before `torchtitan`."""

from oellm.parallel.titan.missing_triton import import_kernels_without_triton

import_kernels_without_triton()
