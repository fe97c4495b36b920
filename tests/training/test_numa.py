"""Binding ranks to their GPU's NUMA node, on a made-up /sys and a made-up driver: no test here has a GPU."""

import json
import os
import subprocess
import sys

import pytest

from oellm.run import numa

DRIVER = """
#include <cstdio>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return index < 4 ? 0 : 101; }
int cuDeviceGetPCIBusId(char *text, int size, int device) {
    return snprintf(text, size, "0000:%02X:00.0", 0xA0 + device) < 0;
}
}
"""
TWO_SOCKETS = ["0-7,16-23", "8-15,24-31"]
FIRST, SECOND = {*range(8), *range(16, 24)}, {*range(8, 16), *range(24, 32)}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=DRIVER, text=True, check=True)
    return str(library)


@pytest.fixture
def machine(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "DRIVER", driver)
    monkeypatch.setattr(numa, "SYSFS", tmp_path)

    def build(node_of_gpu, cores_of_node):
        files = {f"bus/pci/devices/0000:a{gpu}:00.0/numa_node": node for gpu, node in enumerate(node_of_gpu)}
        files |= {f"devices/system/node/node{node}/cpulist": cores for node, cores in enumerate(cores_of_node)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(f"{content}\n")

    return build


def test_each_rank_gets_the_granted_cores_beside_its_gpu(machine):
    machine([1, 1, 0, 0], TWO_SOCKETS)
    assert numa.cores_of_ranks(4, FIRST | SECOND) == [SECOND, SECOND, FIRST, FIRST]
    assert numa.cores_of_ranks(4, set(range(16))) == [set(range(8, 16))] * 2 + [set(range(8))] * 2


@pytest.mark.parametrize(
    ("node_of_gpu", "cores_of_node", "ranks", "allowed"),
    [
        ([0, 1], TWO_SOCKETS, 2, FIRST),  # Slurm gave no core beside the second GPU.
        ([0, 1], TWO_SOCKETS, 2, FIRST | {8, 9, 10}),
        ([0, 0, 0, 0], TWO_SOCKETS, 4, set(range(16))),  # Eight cores, but for four ranks.
        ([-1, -1], TWO_SOCKETS, 2, FIRST | SECOND),  # A virtual machine.
        ([0, 1], ["0-31", ""], 2, FIRST | SECOND),  # A node of memory alone.
        ([], [], 2, FIRST | SECOND),
        ([0, 0, 1, 1], TWO_SOCKETS, 5, FIRST | SECOND),
    ],
)
def test_no_rank_is_bound_unless_all_get_enough(machine, node_of_gpu, cores_of_node, ranks, allowed):
    machine(node_of_gpu, cores_of_node)
    assert numa.cores_of_ranks(ranks, allowed) == []


def test_no_rank_is_bound_without_a_driver(monkeypatch):
    monkeypatch.setattr(numa, "DRIVER", "libnothing.so")
    assert numa.cores_of_ranks(1, FIRST) == []


def cores_of_a_rank(rank):
    code = "import os; from oellm.run.numa import bind_rank; bind_rank(); print(sorted(os.sched_getaffinity(0)))"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "LOCAL_RANK": str(rank)})
    )


def test_a_rank_runs_on_the_cores_that_the_launcher_chose(machine, monkeypatch):
    own = sorted(os.sched_getaffinity(0))
    machine([1, 0], [own[0], own[-1]])
    monkeypatch.setattr(numa, "FEWEST_CORES", 1)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"})
    numa.plan_binding(2)
    assert (cores_of_a_rank(0), cores_of_a_rank(1), os.environ["OMP_NUM_THREADS"]) == ([own[-1]], [own[0]], "1")
    os.environ[numa.CORES_VARIABLE] = "[[100000]]"  # As if the cores had been taken away since.
    assert cores_of_a_rank(0) == own
