"""Names on the Hugging Face hub, and what this machine holds of them. It asks no network."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from oellm.errors import UserError
from oellm.files import read_json, read_record
from oellm.hub import gathered

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLE_FILE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
GATHER_INSTEAD = "If the cluster has none, use `oellm gather` (docs/offline.md)."
MAIN = "refs/main"  # In a repository's folder. It holds the commit that the name means.


def is_hub_name(name: str) -> bool:
    """`owner/name`, where no folder is called `owner`."""
    return "/" in name and bool(HUB_NAME.fullmatch(name)) and not Path(name).parent.exists()


def folder_to_bind(name: str) -> str | None:
    """What a container must see to read this model. In the hub's cache, a snapshot's files link to its neighbours."""
    folder = cached_folder(name) if is_hub_name(name) else Path(name)
    return str(folder.parents[1] if folder.parent.name == "snapshots" else folder) if folder else None


def entry_name(name: str) -> str:
    return f"models--{name.replace('/', '--')}"


def is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")


def name_of(snapshot: Path) -> str:
    return snapshot.parents[1].name.removeprefix("models--").replace("--", "/")


def own_cache() -> Path:
    from huggingface_hub import constants  # It reads the variables once, so it is imported after they are set.

    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def shell_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser()


def keeping_login(variables: Mapping[str, str]) -> dict[str, str]:
    """For this process's environment. `hf auth login` stores its token in HF_HOME, and moving that would hide it."""
    token = shell_home() / "token"
    if "HF_HOME" in variables and "HF_TOKEN_PATH" not in os.environ and os.path.isfile(token):
        return {**variables, "HF_TOKEN_PATH": str(token)}
    return dict(variables)


def variables_for_jobs() -> dict[str, str]:
    """With these, a job finds what this process finds, whatever it inherits."""
    variables = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_CACHE") if os.environ.get(name)}
    if folder := gathered.find_folder():
        variables[gathered.VARIABLE] = str(folder)
    return variables


def snapshots(name: str) -> Iterator[Path]:
    """The folders that hold files of this model: in the cache, and then among what was gathered."""
    if not HUB_NAME.fullmatch(name):
        return
    yield from _main_snapshot(own_cache() / entry_name(name))
    if copy := gathered.part(f"{gathered.HUB}/{entry_name(name)}"):
        yield from _main_snapshot(copy)


def _main_snapshot(repository: Path) -> Iterator[Path]:
    commit = (repository / MAIN).read_text().strip() if os.path.isfile(repository / MAIN) else ""
    if commit and (repository / "snapshots" / commit).is_dir():
        yield repository / "snapshots" / commit


def listing_file(snapshot: Path) -> Path:
    return snapshot.parents[1] / "oellm" / f"{snapshot.name}.json"


def listed_files(snapshot: Path) -> list[str] | None:
    """All that the hub has at a snapshot's commit. None where the download left no list."""
    if os.path.isfile(listing := listing_file(snapshot)):
        return read_record(listing)["files"]
    import huggingface_hub

    name = name_of(snapshot)
    with contextlib.suppress(Exception):  # Only newer clients keep a list, and have this function and its error.
        tree = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])
        return [file.path for file in tree]
    return None


def cached_folder(name: str) -> Path | None:
    """Where this machine holds this model with all of its weights."""
    return next(filter(has_weights, snapshots(name)), None)


def has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and all(file.is_file() for file in weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    """Those that Transformers would read. Any others in the folder are strays."""
    return sorted(set(weight_map(folder).values())) or [_main_file(folder)]


def weight_map(folder: Path) -> dict[str, Path]:
    """The file of each tensor, by the index. Empty for a model in one file."""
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
    files = [folder / name for name in (SINGLE_FILE, INDEX, PICKLE_FILE, PICKLE_INDEX)]
    return next((file for file in files if file.is_file()), files[0])
