"""What a newcomer must do at a site, and how much of it is done."""

from __future__ import annotations

import glob
import grp
import os
import re

from oellm.cluster.sites.profile import Profile, Step, is_on_site

_EVERYWHERE = [
    Step("Run `oellm doctor`, which checks the steps above, the image and your account."),
    Step("Run `oellm submit --nodes 2 doctor`, which checks the GPUs and the network. `oellm logs` shows its answer."),
]


def steps_of(profile: Profile) -> list[Step]:
    return [*profile.first_steps, *_EVERYWHERE]


def what_is_missing(step: Step) -> str | None:
    """Tell what shows that a step is not done. None means that it is done, or cannot be checked."""
    if step.group and not _is_in_group(step.group):
        return f"this login is not in the group {step.group}"
    if step.folder and not glob.glob(os.path.expandvars(step.folder)):
        return f"there is no folder {step.folder}"
    return None


def _is_in_group(name: str) -> bool:
    """A new group counts only from the next login on, so this asks the process and not the directory."""
    try:
        return grp.getgrnam(name).gr_gid in (os.getgid(), *os.getgroups())
    except KeyError:
        return False


def in_plain_text(step: Step) -> str:
    return re.sub(r"\[([^]]*)\]\(([^)]*)\)", r"\1 (docs/\2)", step.do)


def as_checklist(profile: Profile) -> str:
    can_check = is_on_site(profile)
    lines = []
    for number, step in enumerate(steps_of(profile), 1):
        text = in_plain_text(step)
        if can_check and (step.group or step.folder) and not what_is_missing(step):
            text = f"Done: {text}"
        lines.append(f"  {number}. {text}")
    return "\n".join(lines)
