"""docs/sites.md, written from the profiles."""

from __future__ import annotations

from oellm.cluster.sites.first_steps import steps_of
from oellm.cluster.sites.profile import Limits, Partition, Profile

_INTRODUCTION = """\
# Sites

[Install oellm](clusters.md#installing), and follow your site's steps. `oellm init` prints them too.

**No site has been tried first-hand.** The facts come from the operators' documentation and from other projects' public
scripts. Those with no source, or a weak one, are listed as unverified. `submit` asks Slurm for the real time limits,
and whether it takes a partition and a QOS. [Correct a profile](clusters.md#profiles) in a file of your own.
`make render` writes this page from `oellm/cluster/profiles/`.
"""


def render_sites_page(profiles: list[Profile]) -> str:
    return "\n".join([_INTRODUCTION, *map(_section, profiles)])


def _section(profile: Profile) -> str:
    lines = [f"## {profile.name}: {profile.title}", ""]
    for number, step in enumerate(steps_of(profile), 1):
        source = f" (Source: {step.source}.)" if step.source else ""
        lines.append(f"{number}. {step.do}{source}")
    lines += ["", _rules(profile), ""]
    lines += ["| Partition | GPUs on a node | Cores | Longest job | Most nodes | Most queued jobs |", "|---" * 6 + "|"]
    for partition in profile.partitions.values():
        lines.append(f"| `{partition.name}` | {_gpus(partition)} | {partition.cpus_per_node} | {_limits(partition)} |")
    for name, qos in profile.qos.items():
        lines.append(f"| with `--qos {name}` | | | {_limits(qos)} |")
    lines += ["", "Sources:", "", *(f"- {source}" for source in profile.sources)]
    return "\n".join([*lines, "", "Unverified:", "", *(f"- {fact}" for fact in profile.unverified), ""])


def _rules(profile: Profile) -> str:
    rules = [
        f"{profile.architecture}, stack `{profile.stack}`, `{profile.container_command}`, "
        f"continues by {profile.continue_by}, interactive by `{profile.interactive}`."
    ]
    if profile.needs_account:
        rules.append("Needs an account.")
    if profile.refused_options:
        rules.append(f"Refuses {', '.join(f'`{option}`' for option in profile.refused_options)}.")
    if not profile.job_network and not profile.login_network:
        rules.append("No node has internet.")
    elif not profile.job_network:
        rules.append("Jobs have no internet.")
    if for_cpus := profile.cpu_partition():
        rules.append(f"Work without GPUs goes to `{for_cpus.name}`.")
    if usual := profile.partition().default_qos:
        rules.append(f"The QOS is `{usual[0]}`, or the next one that your project has.")
    return " ".join(rules)


def _gpus(partition: Partition) -> str:
    if not partition.gpus_per_node:
        return "none"
    return f"{partition.gpus_per_node} {partition.gpu}, {partition.gpu_memory_gib:g} GB"


def _limits(limits: Limits) -> str:
    return " | ".join(str(limit or "") for limit in (limits.max_time, limits.max_nodes, limits.max_jobs))
