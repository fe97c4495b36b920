"""Every request to the Hugging Face hub for a model's files. Each has a time limit, and each refusal its remedy."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oellm.errors import UserError, first_line
from oellm.files import write_record, write_text
from oellm.hub.cache import GATHER_INSTEAD, MAIN, entry_name, listing_file, own_cache
from oellm.hub.deadline import within

ANSWER_SECONDS = 15
_LOG_IN = "log in with `hf auth login` or export HF_TOKEN"
_WITHOUT_NETWORK = f"Run this on a node with a network. {GATHER_INSTEAD}"


class HubError(UserError):
    """The hub gave nothing. `reason` says why, and what helps, in one or two sentences."""

    def __init__(self, reason: str, subject: str = "") -> None:
        super().__init__(f"{subject} {reason}".strip())
        self.reason = reason


class Revision(NamedTuple):
    """One commit of a model's repository."""

    name: str
    commit: str
    files: list[str]

    @property
    def snapshot(self) -> Path:
        return own_cache() / entry_name(self.name) / "snapshots" / self.commit

    def download(self, patterns: Sequence[str]) -> None:
        """Download the files that match. The list of all files is stored first, so that a download cut short shows."""
        import huggingface_hub as client

        listing = listing_file(self.snapshot)
        listing.parent.mkdir(parents=True, exist_ok=True)
        write_record(listing, {"files": self.files})
        missing = [file for file in matching(self.files, patterns) if not (self.snapshot / file).is_file()]
        with explained(self.name):
            if missing:  # A download would try again for minutes where this fails at once.
                address = client.hf_hub_url(self.name, missing[0], revision=self.commit)
                client.get_hf_file_metadata(address, timeout=client.constants.HF_HUB_ETAG_TIMEOUT)
            for file in missing:
                client.hf_hub_download(self.name, file, revision=self.commit)

    def publish(self) -> Path:
        """Make the repository's name mean this commit in the cache, and return the snapshot."""
        self.snapshot.mkdir(parents=True, exist_ok=True)
        reference = self.snapshot.parents[1] / MAIN
        reference.parent.mkdir(exist_ok=True)
        write_text(reference, self.commit)
        return self.snapshot


def matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [file for file in files if any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)]


def find_revision(name: str, commit: str | None = None) -> Revision:
    """Ask the hub for a model's files at `commit`, or else at its newest."""
    info = ask_about(name, "model")
    if commit and commit != info.sha:
        info = ask_about(name, "model", commit)
    return Revision(name, info.sha, [file.rfilename for file in info.siblings or []])


def ask_about(name: str, kind: str, revision: str = "main") -> Any:
    """Return a repository's description. Without our time limit, the client waits for ever behind a silent proxy."""
    import huggingface_hub

    with explained(name, kind):
        return within(ANSWER_SECONDS, lambda: huggingface_hub.repo_info(name, repo_type=kind, revision=revision))


@contextlib.contextmanager
def explained(name: str, kind: str = "model") -> Iterator[None]:
    """Turn the client's errors into a `HubError` that names the remedy."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:  # The client raises the errors of whichever HTTP library it has.
        if isinstance(error, OSError) and error.errno and error.filename:  # The disk's, not the hub's.
            raise
        raise HubError(_reason(error, name, kind)) from None


def _reason(error: Exception, name: str, kind: str) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    causes = list(_causes(error))
    status = _http_status(causes)
    has_login = bool(huggingface_hub.get_token())
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        section = "datasets/" if kind == "dataset" else ""
        page = f"{huggingface_hub.constants.ENDPOINT}/{section}{name}"
        if has_login:
            return f"It is gated, and your Hugging Face token has no access to it. Accept its terms at {page}."
        return f"It is gated, and you are not logged in. Accept its terms at {page}, and {_LOG_IN}."
    if status in (401, 403, 404):
        login = "give your token access to it" if has_login else _LOG_IN
        return f"The hub has no such {kind} for you (HTTP {status}). Correct the name; for a private one, {login}."
    if status == 429:
        higher = "" if has_login else f", or {_LOG_IN}: without a login, all users of this node share one limit"
        return f"The hub's rate limit is reached (HTTP 429). Try again in five minutes{higher}."
    if status:
        return f"The hub answered with HTTP {status}. Try again later."
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set, as it is in every job. {_WITHOUT_NETWORK}"
    if any(map(_is_of_the_network, causes)):
        return f"The hub cannot be reached ({first_line(error) or type(error).__name__}). {_WITHOUT_NETWORK}"
    return " ".join(str(error).split())


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _http_status(errors: Sequence[BaseException]) -> int | None:
    for error in errors:
        response = getattr(error, "response", None)
        if response is not None:
            return response.status_code
    return None


def _is_of_the_network(error: BaseException) -> bool:
    library = type(error).__module__
    return isinstance(error, (ConnectionError, TimeoutError)) or library.startswith(("httpx", "requests", "urllib3"))
