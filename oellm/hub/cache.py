"""Names on the Hugging Face hub, and what this machine holds of them. It asks no network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from oellm.errors import UserError
from oellm.files import read_json, read_record
from oellm.hub import gathered

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE_FILE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"
MAIN_FILES = (SINGLE_FILE, INDEX, PICKLE_FILE, PICKLE_INDEX)  # Transformers reads the first that a model has.
GATHER_INSTEAD = "If the cluster has none, use `oellm gather` (docs/offline.md)."
MAIN = "refs/main"  # In a repository's folder. It holds the commit that the name means.


def is_hub_name(name: str) -> bool:
    """Whether this is `owner/name`, where no folder is called `owner`."""
    return "/" in name and bool(HUB_NAME.fullmatch(name)) and not Path(name).parent.exists()


def folder_to_bind(name: str) -> str | None:
    """Return what a container must see to read this model, if this machine has it."""
    folder = cached_folder(name) if is_hub_name(name) else Path(name)
    if folder is None:
        return None
    if folder.parent.name == "snapshots":  # In the hub's cache, a snapshot's files link to its neighbours.
        return str(folder.parents[1])
    return str(folder)


def entry_name(name: str) -> str:
    """Return the name of a model's folder in the hub's cache."""
    return f"models--{name.replace('/', '--')}"


def is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")


def name_of(snapshot: Path) -> str:
    """Return the hub name of the model in `models--OWNER--NAME/snapshots/COMMIT`."""
    return snapshot.parents[1].name.removeprefix("models--").replace("--", "/")


def own_cache() -> Path:
    from huggingface_hub import constants  # It reads the variables once, so it is imported after they are set.

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def shell_home() -> Path:
    """Return HF_HOME as it is now. Asking the client would fix its value before a job's variables are set."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser()


def keeping_login(variables: Mapping[str, str]) -> dict[str, str]:
    """Add the path of the token that `hf auth login` stored in HF_HOME, where these variables move that folder."""
    token = shell_home() / "token"
    if "HF_HOME" in variables and "HF_TOKEN_PATH" not in os.environ and os.path.isfile(token):
        return {**variables, "HF_TOKEN_PATH": str(token)}
    return dict(variables)


def variables_for_jobs() -> dict[str, str]:
    """Return the variables with which a job finds what this process finds, whatever it inherits."""
    variables = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_CACHE") if os.environ.get(name)}
    if folder := gathered.find_folder():
        variables[gathered.VARIABLE] = str(folder)
    return variables


def snapshots(name: str) -> Iterator[Path]:
    """Yield the folders that hold files of this model: in the cache, and then among what was gathered."""
    if not HUB_NAME.fullmatch(name):
        return
    yield from _main_snapshot(own_cache() / entry_name(name))
    if copy := gathered.part(f"{gathered.HUB}/{entry_name(name)}"):
        yield from _main_snapshot(copy)


def _main_snapshot(repository: Path) -> Iterator[Path]:
    if not os.path.isfile(repository / MAIN):
        return
    commit = (repository / MAIN).read_text().strip()
    snapshot = repository / "snapshots" / commit
    if commit and snapshot.is_dir():
        yield snapshot


def listing_file(snapshot: Path) -> Path:
    """Return where oellm's download notes all files that the hub has at a snapshot's commit."""
    return snapshot.parents[1] / "oellm" / f"{snapshot.name}.json"


def listed_files(snapshot: Path) -> list[str] | None:
    """Return all files that the hub has at a snapshot's commit, or None where the download left no list."""
    listing = listing_file(snapshot)
    if os.path.isfile(listing):
        return read_record(listing)["files"]
    import huggingface_hub

    # `hf download` keeps a list too, but not in the clients that Python 3.9 can install.
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        return None
    name = name_of(snapshot)
    try:
        tree = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except (huggingface_hub.errors.CachedRepoTreeNotFoundError, huggingface_hub.errors.HFValidationError):
        return None
    return [file.path for file in tree]


def cached_folder(name: str) -> Path | None:
    """Return where this machine holds this model with all of its weights."""
    for snapshot in snapshots(name):
        if has_weights(snapshot):
            return snapshot
    return None


def has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and all(file.is_file() for file in weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    """Return the files that Transformers would read. Any others in the folder are strays."""
    return sorted(set(weight_map(folder).values())) or [_main_file(folder)]


def weight_map(folder: Path) -> dict[str, Path]:
    """Return the file of each tensor, by the index. It is empty for a model in one file."""
    index = _main_file(folder)
    if index.suffix != ".json":
        return {}
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise UserError(f"{index} has no weight_map.")
    return {name: folder / str(file) for name, file in names.items()}


def _main_file(folder: Path) -> Path:
    if named := read_json(folder / "config.json").get("transformers_weights"):
        return folder / Path(str(named)).name
    for name in MAIN_FILES:
        if (folder / name).is_file():
            return folder / name
    return folder / SINGLE_FILE
