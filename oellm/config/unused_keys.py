"""Keys that count only once another key switches their feature on."""

from __future__ import annotations

from collections.abc import Sequence

from oellm.config.flavors import SHAPE_KEYS
from oellm.config.job import Job


def check_unused_key(job: Job, name: str, switches: Sequence[str], reason: str) -> list[str]:
    """Refuse or warn of the key `name`, which has no effect at the values that `switches` have.

    Whoever writes it and none of the switches expects a feature that the run would lack, so that is refused. Whoever
    has switched the feature off gets the run that was asked for, as do other projects' files, which list such keys.
    """
    if not job.wrote(name):
        return []
    is_switched_off = any(job.wrote(switch) for switch in switches)
    may_only_be_listed = job.source.lists_every_key or job.source.is_foreign
    if is_switched_off or may_only_be_listed or job.inherited.is_resuming:
        return job.unused(name, reason)
    raise job.error(name, f"has no effect {reason}. Set {' or '.join(switches)}, or remove the key.")


def check_switches(job: Job) -> list[str]:
    """Refuse or warn of every key that the job writes while a switch that it `needs` is off."""
    warnings = []
    for name, key in job.keys.items():
        if name.removeprefix("model.") in SHAPE_KEYS:  # `resolve_shape` has checked it against the model.
            continue
        off = [switch for switch in key.needs if not switch.is_on([job[switch.key], job[switch.or_key or switch.key]])]
        if not off or not job.wrote(name):
            continue
        is_only_listed = job.source.lists_every_key and not job.is_flag(name)
        if key.is_demand:
            warnings += check_unused_key(job, name, [off[0].key], off[0].reason)
        elif not is_only_listed:
            warnings += job.unused(name, off[0].reason)
    return warnings
