"""Slurm accepts each site's scripts, on partitions of that site's names and shapes."""

import pytest

from oellm.cluster.sites.profile import read_profile
from oellm.places import PROFILES
from tests.cluster.in_process import in_process
from tests.support.commands import ROOT

# `local` comes first: it runs on the test cluster as that starts.
ALL_PROFILES = sorted(PROFILES.glob("*.toml"), key=lambda path: (path.stem != "local", path))


def become(slurm, profile):
    """The site's nodes are never started, which `--test-only` does not need."""
    lines, partitions = ["SlurmdTimeout=0"], [p for p in profile.partitions.values() if not p.options]
    for number, partition in enumerate(partitions):
        nodes = f"{profile.name}{'abcdefgh'[number]}[1-70]"
        gres = f"Gres=gpu:{partition.gpus_per_node}" if profile.asks_for_gpus and partition.gpus_per_node else ""
        memory = partition.memory_mb or 250_000
        ports = f"[{8000 + 100 * number}-{8069 + 100 * number}]"
        lines.append(
            f"NodeName={nodes} NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports} State=CLOUD "
            f"CPUs={partition.cpus_per_node} RealMemory={memory} {gres}"
        )
        limits = [limit.max_time for limit in (partition, *profile.qos.values())]
        time = "UNLIMITED" if profile.qos else limits[0] or "UNLIMITED"
        lines.append(
            f"PartitionName={partition.name} Nodes={nodes} MaxTime={time} MaxNodes={partition.max_nodes or 999}"
        )
    slurm.stop_daemon("slurmctld")
    slurm.write_configuration("\n".join([*lines, "EnforcePartLimits=ALL"]))
    slurm.start_controller()
    for name in profile.qos.keys() - {"normal"}:
        slurm.run("sacctmgr", "-i", "add", "qos", name)
    if profile.name == "jupiter":
        reservation = ["ReservationName=develbooster", "StartTime=now", "Duration=600", "Users=root"]
        slurm.run("scontrol", "create", "reservation", *reservation, "Nodes=jupitera[1-4]")


@pytest.mark.parametrize("path", ALL_PROFILES, ids=lambda path: path.stem)
def test_slurm_accepts_the_wrapper_and_every_partitions_script(slurm, tiny_job, tmp_path, path):
    profile = read_profile(path)
    if profile.partitions:
        become(slurm, profile)
    scripts = [ROOT / f"slurm/{profile.name}.sh"]
    choices = [[f"--partition={name}"] for name in profile.partitions]
    choices += [[f"--qos={name}", f"--nodes={qos.min_nodes or 1}"] for name, qos in profile.qos.items()]
    job = tiny_job({"training.global_batch_size": None})
    for number, options in enumerate(choices):
        scripts.append(tmp_path / f"{number}.sh")
        dry_run = in_process("submit", job, "--cluster", profile.name, "--account=project", "--dry-run", *options)
        scripts[-1].write_text(dry_run.stdout)
    for script in scripts:
        slurm.run("sbatch", "--test-only", script)
    if profile.partitions:
        with pytest.raises(AssertionError, match=r"configuration is not available|CPU count"):
            slurm.run("sbatch", "--test-only", f"--cpus-per-task={profile.partition().cpus_per_node + 1}", scripts[0])
