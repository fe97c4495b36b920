import argparse
import importlib
import os
import pkgutil
import platform
import sys
import tempfile
from pathlib import Path

from oellm.processes import usable_cores

HELPERS = ("__main__", "corpora", "measure", "turns")


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())


def main():
    known = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name not in HELPERS]
    parser = argparse.ArgumentParser("python -m tests.speed", description="Exits with 1 if a target is missed.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(known)}")
    print(f"{usable_cores()} cores of {processor()}, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}")
    missed = 0
    for name in names:
        module = importlib.import_module(f"{__package__}.{name}")
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory(prefix="oellm-bench-") as scratch:
            for result in module.run(Path(scratch)):
                print(f"  {result}", flush=True)
                missed += not result.holds
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
