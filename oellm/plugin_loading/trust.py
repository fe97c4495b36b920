"""Whether a plug-in that was found in a run folder may run. The folder may be anybody's, even where a copy is ours."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from oellm.errors import UserError
from oellm.files import user_cache

VARIABLE = "OELLM_TRUST_PLUGIN"


def _marks(digest: str) -> list[Path]:
    """A cluster may have a cache of its own, and not every command knows of it. Consent counts in either."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oellm"
    return [cache / f"trusted-plugins-{os.getuid()}" / digest for cache in (user_cache(), usual)]


def remember(digest: str) -> None:
    """For a plug-in that the user's own job names. Without a cache to write to, the user is asked later."""
    with contextlib.suppress(OSError):
        mark = _marks(digest)[0]
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def require_trust(path: Path, digest: str, helpers: Sequence[str] = ()) -> None:
    """`digest` is of the bytes that will run: those of the file, and of the `helpers` beside it."""
    if not _is_trusted(digest):
        what = f"it, and {', '.join(helpers)} beside it" if helpers else "it"
        raise UserError(
            f"{path} is a plug-in that you have not trained with here, and it would run as you. "
            f"Read {what}. If you trust it, put {VARIABLE}={digest} before the command."
        )


def remember_optimizer(dotted_name: str) -> None:
    """For an optimizer that the user's own job names."""
    remember(_digest_of_name(dotted_name))


def require_trusted_optimizer(dotted_name: str) -> None:
    """For a name that a run folder gives. Importing it runs whichever module has that name."""
    digest = _digest_of_name(dotted_name)
    if dotted_name.rpartition(".")[0] != "torch.optim" and not _is_trusted(digest):
        raise UserError(
            f"The run names the optimizer {dotted_name}, which no job of yours has named here. Importing it would "
            f"run its code as you. If you trust it, put {VARIABLE}={digest} before the command."
        )


def _digest_of_name(dotted_name: str) -> str:
    return hashlib.sha256(f"optimizer {dotted_name}".encode()).hexdigest()


def _is_trusted(digest: str) -> bool:
    for mark in _marks(digest):
        with contextlib.suppress(OSError):
            if all(place.lstat().st_uid == os.getuid() for place in (mark, mark.parent)):
                return True  # A project may share its cache, so a mark counts only for the user who made it.
    return digest in os.environ.get(VARIABLE, "").split(",")
