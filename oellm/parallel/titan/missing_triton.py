"""`import torchtitan` reaches `import triton`, which CPU builds of torch do not bring."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

KERNELS = "torchtitan.models.moe.kernels"


def import_kernels_without_triton() -> None:
    """Load the one module that needs Triton against a stand-in, then take the stand-in away.

    It must not stay: torch probes for Triton too, and would take it for the real one.
    """
    package = importlib.util.find_spec("torchtitan")
    if package is None or KERNELS in sys.modules or importlib.util.find_spec("triton"):
        return
    import torch  # noqa: F401  Its own probes must run before the stand-in exists.

    assert package.origin
    source = Path(package.origin).parent / "models/moe/kernels.py"
    spec = importlib.util.spec_from_file_location(KERNELS, source)
    assert spec and spec.loader
    language, triton = ModuleType("triton.language"), ModuleType("triton")
    vars(language).update(constexpr=int)
    vars(triton).update(jit=lambda kernel: kernel, language=language)
    kernels = importlib.util.module_from_spec(spec)
    sys.modules.update({"triton": triton, "triton.language": language})
    try:
        spec.loader.exec_module(kernels)
    finally:
        del sys.modules["triton"], sys.modules["triton.language"]
    sys.modules[KERNELS] = kernels
