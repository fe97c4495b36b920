"""What a site's file systems mean for a job's paths."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from oellm.cluster.sites.profile import Profile, Storage, is_on_site
from oellm.errors import UserError

_EVERYWHERE = [Storage(path, node_local=True) for path in ("/tmp", "/var/tmp", "/dev/shm")]


def _rule(profile: Profile, path: Path) -> Storage:
    """Find the first rule that covers a path, as it is spelt or with its links resolved."""
    real = Path(os.path.realpath(path))
    folders = [str(folder) for folder in (real, *real.parents, path, *path.parents)]
    for rule in [*profile.storage, *_EVERYWHERE]:
        if fnmatch.filter(folders, os.path.expandvars(rule.path)):
            return rule
    return Storage("")


def require_reachable(profile: Profile, paths: Iterable[Path]) -> None:
    for path in paths:
        rule = _rule(profile, path)
        if rule.login_only:
            raise UserError(f"{path} lies under {rule.path}, which {profile.name}'s compute nodes lack. Move it.")


def require_shared(profile: Profile, output: Path, dry_run: bool) -> None:
    """What a job writes to its node's own disk is lost with the job."""
    rule = _rule(profile, output)
    if not rule.node_local:
        return
    # On a single machine /tmp is shared, and away from the site it is the scratch space of whoever tries a job out.
    if rule not in profile.storage and (profile.may_be_one_machine or (dry_run and not is_on_site(profile))):
        return
    raise UserError(
        f"{output} lies under {rule.path}, which is node-local on {profile.name}: what a job wrote there would stay "
        f"on its node. Choose a folder on shared storage, such as {profile.output_dir}."
    )


def storage_warnings(profile: Profile, output: Path, inputs: Iterable[Path]) -> list[str]:
    warnings = []
    rule = _rule(profile, output)
    if rule.node_local:
        warnings.append(f"{output} is on node-local storage: other nodes and later jobs will not find what it holds.")
    elif rule.purge:
        warnings.append(f"{output} is on purged storage: {rule.purge}. Copy what you want to keep.")
    local = [path for path in inputs if _rule(profile, path).node_local]
    if local:
        warnings.append(f"{local[0]} is on node-local storage: a job finds it only if every node has a copy.")
    return warnings
