"""A process in which torch believes in CUDA, and which forks once for each simulated rank. This file is torch-free."""

import ctypes
import gc
import hashlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

SOURCE = Path(__file__).with_name("accelerator.cpp")


class RankError(Exception):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_gib: int


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 80)
A100 = Card("NVIDIA A100-SXM4-80GB", (8, 0), 80)


@dataclass(frozen=True)
class Place:
    """Which rank is simulated. The default is not on the first GPU of its node, where a wrong index would not show."""

    ranks: int = 8
    rank: int = 1
    card: Card = H100


@dataclass
class Findings:
    """What happened from the start of the second step to the start of the third."""

    waits: dict[str, int] = field(default_factory=dict)  # How often the host waited for the GPU, by function.
    collectives: set[str] = field(default_factory=set)
    matmul_sizes: set[int] = field(default_factory=set)  # The lengths of all axes of all factors.
    graphs: int = 0  # Compiled in the first step.
    late_graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    peak_gib: float = 0.0
    peak_at: str = ""
    estimate_gib: float = 0.0


class Simulator(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _prepare, (_build_library(),))

    def run(self, job_file, place, plant=None):
        """The findings of a job. `plant` names a mistake of `mistakes.py`."""
        return self.submit(_in_fork, job_file, place, plant).result(timeout=600)


def _build_library():
    """It is kept in the virtual environment, for each version of torch and of the source."""
    digest = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    library = Path(sys.prefix) / f"accelerator-{digest[:12]}.so"
    if not library.exists():
        torch = Path(importlib.util.find_spec("torch").origin).parent
        draft = library.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", draft], check=True)
        draft.rename(library)
    return library


def _prepare(library):
    os.environ["OMP_NUM_THREADS"] = "1"
    ctypes.CDLL(str(library))
    gc.disable()
    importlib.import_module("tests.gpu_path.rank")
    gc.freeze()  # A collection would touch, and so copy, every page of this process.
    gc.enable()


def _in_fork(*arguments):
    simulate = importlib.import_module("tests.gpu_path.rank").simulate
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(simulate, *arguments).result()
