"""Downloads the data files of one split of a Hugging Face dataset. They are then read like any other files."""

from __future__ import annotations

import re
from pathlib import Path

from oellm.data.store.splits import choose_splits
from oellm.errors import UserError
from oellm.hub.download import HubError, ask_about, explained


def download(name: str, subset: str | None, split: str | None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    paths = []
    try:
        for address in _resolve(name, subset, split):  # hf://datasets/<owner>/<name>@<commit>/<file>
            repository, _, rest = address.removeprefix("hf://datasets/").partition("@")
            commit, _, file = rest.partition("/")
            with explained(name, "dataset"):
                paths.append(Path(hf_hub_download(repository, file, repo_type="dataset", revision=commit)))
    except HubError as error:
        raise HubError(error.reason, f"{name} is not a file, and cannot be opened as a Hugging Face dataset.") from None
    return paths


def _resolve(name: str, subset: str | None, split: str | None) -> list[str]:
    import datasets

    # Only the list of files is wanted. These two ask further hosts, which a cluster's firewall lets time out.
    datasets.config.USE_PARQUET_EXPORT = False
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    ask_about(name, "dataset")  # `datasets` has no time limit, and reports a rate limit as a lost connection.
    try:
        with explained(name, "dataset"):
            files = datasets.load_dataset_builder(name, subset).config.data_files
    except HubError as error:
        # `datasets` raises a plain ValueError for this, and lists the subsets only in its text.
        if several := re.search(r"Config name is missing.*?(\[.*?\])", error.reason):
            raise UserError(f"{name} has the subsets {several[1]}. Give --subset.") from None
        raise
    by_split = {str(key): list(value) for key, value in (files or {}).items()}
    return [file for chosen in choose_splits(name, list(by_split), split) for file in by_split[chosen]]
