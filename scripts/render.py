"""Write the files that follow from the shipped profiles. `make render` runs this."""

from __future__ import annotations

from pathlib import Path

from oellm.cluster.image.definition import render_definition
from oellm.cluster.profile import SHIPPED, Profile, read_profile
from oellm.cluster.script import render_wrapper
from oellm.cluster.stacks import STACKS

ROOT = Path(__file__).parents[1]


def _site_section(profile: Profile) -> str:
    facts = f"{profile.architecture}, stack `{profile.stack}`, `{profile.container_command}`"
    lines = [f"## {profile.name}: {profile.title}", ""]
    lines.append(f"{facts}, continues by {profile.continue_by}, interactive by `{profile.interactive}`.")
    if profile.needs_account:
        lines[-1] += " Needs an account."
    if profile.refused_options:
        lines[-1] += f" Refuses {', '.join(f'`{option}`' for option in profile.refused_options)}."
    lines += ["", "| Partition | GPUs on a node | Cores | Longest job | Most nodes |", "|---|---|---|---|---|"]
    for p in profile.partitions.values():
        gpus = f"{p.gpus_per_node} {p.gpu}, {p.gpu_memory_gib:g} GB"
        lines.append(f"| `{p.name}` | {gpus} | {p.cpus_per_node} | {p.max_time or '?'} | {p.max_nodes or '?'} |")
    for name, qos in profile.qos.items():
        lines.append(f"| with `--qos {name}` | | | {qos.max_time or ''} | {qos.max_nodes or ''} |")
    return "\n".join([*lines, "", "Unverified:", "", *(f"- {fact}" for fact in profile.unverified), ""])


def rendered_files() -> dict[Path, str]:
    profiles = [read_profile(path) for path in sorted(SHIPPED.glob("*.toml"))]
    files = {}
    for profile in profiles:
        files[ROOT / f"containers/{profile.name}.def"] = render_definition(profile, STACKS[profile.stack])
        files[ROOT / f"slurm/{profile.name}.sh"] = render_wrapper(profile)
    introduction = (
        "# Sites\n\n**No site has been tried first-hand.** The facts come from the operators' documentation and from\n"
        "other projects' public scripts; those with no source, or a weak one, are listed as unverified. Run\n"
        "`oellm submit --nodes 2 --time 10 doctor` first, and [correct a profile](clusters.md#profiles) in a file of\n"
        "your own. `make render` writes this page from `oellm/cluster/profiles/`.\n"
    )
    files[ROOT / "docs/sites.md"] = "\n".join([introduction, *(_site_section(p) for p in profiles if p.partitions)])
    return files


if __name__ == "__main__":
    for path, text in rendered_files().items():
        path.write_text(text)
        path.chmod(0o755 if path.suffix == ".sh" else 0o644)
