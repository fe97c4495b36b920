"""The data files of one split of a Hugging Face dataset. Our own readers then read them."""

from __future__ import annotations

import re
from pathlib import Path

from oellm import console
from oellm.errors import UserError
from oellm.files import read_json

DEFAULT_SPLIT = "train"


def is_dataset_folder(folder: Path) -> bool:
    """Written by `save_to_disk`, or a copy of a hub repository, whose card begins with front matter."""
    if (folder / "dataset_dict.json").is_file() or _is_saved_split(folder):
        return True
    card = folder / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def folder_files(folder: Path, subset: str | None, split: str | None) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        folder /= _choose_split(folder, read_json(folder / "dataset_dict.json").get("splits", []), split)
    elif not _is_saved_split(folder):
        return [Path(file) for file in _resolve(str(folder.absolute()), subset, split)]
    elif split:
        raise UserError(f"{folder} is one saved split already. Leave --split out.")
    if subset:
        raise UserError(f"{folder} is a saved dataset, which has no subsets. Leave --subset out.")
    return [folder / file["filename"] for file in read_json(folder / "state.json").get("_data_files", [])]


def download(name: str, subset: str | None, split: str | None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    paths = []
    for address in _resolve(name, subset, split):  # hf://datasets/<owner>/<name>@<commit>/<file>
        repository, _, rest = address.removeprefix("hf://datasets/").partition("@")
        commit, _, file = rest.partition("/")
        paths.append(Path(hf_hub_download(repository, file, repo_type="dataset", revision=commit)))
    return paths


def _is_saved_split(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _resolve(name: str, subset: str | None, split: str | None) -> list[str]:
    import datasets

    # Only the list of files is wanted. These two ask further hosts, which a cluster's firewall lets time out.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.HF_DATASETS_TRUST_REMOTE_CODE = False  # Before version 4, a dataset could bring a script.
    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
    except Exception as error:  # The library has no common base for its own errors and the network's.
        reason = " ".join(str(error).split())
        if several := re.search(r"Config name is missing.*?(\[.*?\])", reason):
            raise UserError(f"{name} has the subsets {several[1]}. Give --subset.") from None
        what = f"{name} is not a file, and" if not Path(name).exists() else name
        raise UserError(f"{what} cannot be opened as a Hugging Face dataset: {reason}") from None
    by_split = {str(key): list(value) for key, value in (files or {}).items()}
    return by_split[_choose_split(name, list(by_split), split)]


def _choose_split(dataset: object, splits: list[str], split: str | None) -> str:
    split = split or DEFAULT_SPLIT
    if split not in splits:
        raise UserError(f"{dataset} has no split {split}. Give --split, one of: {', '.join(splits)}.")
    if others := [other for other in splits if other != split]:
        console.note(f"{dataset}: reading the split {split}, and not {', '.join(others)}.")
    return split
