"""What the server of `tests.support.ranks` imports, once, before it forks any rank."""

import gc
import importlib

for name in (
    "pytest",
    "oellm.training.loop",
    "oellm.training.worker",
    "torch._dynamo",
    "torch.distributed.pipelining",
    "torch.testing._internal.distributed.fake_pg",
):
    importlib.import_module(name)
gc.freeze()  # A collection would touch, and so copy, every page of the server.
