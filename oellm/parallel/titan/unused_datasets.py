"""TorchTitan's text loader imports `datasets`, pandas and Arrow. No rank uses them, and each would pay seconds."""

from __future__ import annotations

import sys
from types import ModuleType

LOADER = "torchtitan.hf_datasets.text_datasets"


def leave_loader_out() -> None:
    """Call it before TorchTitan's models are imported. They import the loader, which we never call."""

    def refuse(*arguments: object, **options: object) -> None:
        raise NotImplementedError("oellm has its own loader.")

    if LOADER not in sys.modules and "datasets" not in sys.modules:
        stand_in = ModuleType(LOADER)
        vars(stand_in).update(build_text_dataloader=refuse, build_text_validation_dataloader=refuse)
        sys.modules[LOADER] = stand_in
