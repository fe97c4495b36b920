"""`user/cluster_paths.toml`: where outputs, caches, tokenizers and datasets are on each cluster."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oellm import console
from oellm.config.foreign.keys import ALL_KEYS
from oellm.config.key import Key
from oellm.config.placeholders import UnsetVariableError, expand, require_filled_in
from oellm.config.toml_file import read_toml
from oellm.errors import UserError, suggestion
from oellm.hub.cache import keeping_login
from oellm.places import profile_files, user_folder

# For each key, the variable that it sets, and the folder under `cache_base` that is its default.
_CACHES = {
    "hf_home": ("HF_HOME", "hf"),
    "hf_datasets_cache": ("HF_DATASETS_CACHE", "hf"),
    "torch_home": ("TORCH_HOME", "torch"),
    "oellm_cache": ("OELLM_CACHE_DIR", "oellm"),
}
_FOR_BUILDS = {"apptainer_cachedir": "CACHEDIR", "apptainer_tmpdir": "TMPDIR"}
# The keys of each kind of table.
_KEYS = {
    "cluster": ("output_dir", "cache_base", "data_dir", "account", "triton_cache", *_CACHES, *_FOR_BUILDS),
    "tokenizer": ("path",),
    "dataset": ("train_prefix", "train_chunks", "validation_prefix", "dataloader", "min_doc_len"),
    "benchmarks": ("path",),
}
_FORMS = {
    "cluster": '["cluster.CLUSTER"]',
    "tokenizer": '["tokenizer.TOKENIZER.CLUSTER"]',
    "dataset": '["dataset.DATASET.TOKENIZER.CLUSTER"]',
    "benchmarks": '["benchmarks.TOKENIZER.CLUSTER"]',
}


class UnknownHereError(UserError):
    """A value uses a variable that this machine lacks."""


@dataclass(frozen=True)
class ClusterPaths:
    """One cluster's tables. Those of other clusters are never expanded: their variables do not exist here."""

    file: Path
    cluster: str
    tables: dict[str, dict[str, Any]]  # By name, without the cluster at its end.

    def error(self, table: str, key: str, problem: str) -> UserError:
        return UserError(f'{self.file}: {key} in ["{table}.{self.cluster}"] {problem}')

    def text(self, table: str, key: str) -> str | None:
        """A value with its variables expanded. None if it is missing or empty."""
        try:
            value = Key(key, "str", None).convert(self.tables.get(table, {}).get(key, ""))
            return expand(value) or None
        except UnsetVariableError as error:
            raise UnknownHereError(*self.error(table, key, str(error)).args) from None
        except ValueError as error:
            raise self.error(table, key, str(error)) from None

    def path(self, table: str, key: str) -> Path | None:
        """A value as a path. A relative one starts from the workspace, which is the folder around user/."""
        text = self.text(table, key)
        if not text:
            return None
        user = self.file.parent
        if user.name != "user":  # The file lies in user/$TITAN_USER/.
            user = user.parent
        return user.parent / text

    def job_variables(self) -> dict[str, str]:
        """The environment variables that place a job's caches."""
        base = self.path("cluster", "cache_base")
        folders = {}
        for key, (variable, below_base) in _CACHES.items():
            folders[variable] = self.path("cluster", key)
            if base and not folders[variable]:
                folders[variable] = base / below_base
        folders["DATA_DIR"] = self.path("cluster", "data_dir")
        return {variable: str(folder) for variable, folder in folders.items() if folder}

    def build_variables(self) -> dict[str, str]:
        """Apptainer's folders under both programs' names. What the user has exported wins.

        The temporary one is not under `cache_base`: unprivileged builds fail on Lustre, GPFS and NFS.
        """
        base = self.path("cluster", "cache_base")
        variables: dict[str, str] = {}
        for key, suffix in _FOR_BUILDS.items():
            ours = f"APPTAINER_{suffix}"
            older = f"SINGULARITY_{suffix}"
            folder = os.environ.get(ours) or os.environ.get(older) or self.path("cluster", key)
            if not folder and base and suffix == "CACHEDIR":  # Layers of base images would fill a home's quota.
                folder = base / "apptainer"
            if folder:
                variables |= {name: os.environ.get(name) or str(folder) for name in (ours, older)}
        return variables

    def as_far_as_known_here(self) -> ClusterPaths:
        """Leave out the keys whose variables this machine lacks, so that a job can be checked away from its cluster.

        Any other mistake in the cluster's table is still refused.
        """
        known = dict(self.tables.get("cluster", {}))
        for key in list(known):
            try:
                self.text("cluster", key)
            except UnknownHereError as error:
                console.warn(f"{error} The key is left out.")
                del known[key]
        return replace(self, tables={**self.tables, "cluster": known})

    def export(self, for_builds: bool = True) -> None:
        """Put the variables into this process. A job inherits them, and must not unpack where builds do."""
        variables = self.job_variables()
        if for_builds:
            variables |= self.build_variables()
        if "APPTAINER_TMPDIR" in variables:  # Apptainer does not create it.
            Path(variables["APPTAINER_TMPDIR"]).mkdir(parents=True, exist_ok=True)
        if self.tables.get("cluster", {}).get("triton_cache"):
            console.warn(f"{self.file}: triton_cache has no effect: compile caches are node-local (OELLM_NODE_CACHE).")
        os.environ.update(keeping_login(variables))

    def names(self, kind: str) -> list[str]:
        """The names of this cluster's tokenizers, datasets or benchmarks."""
        return [name.removeprefix(f"{kind}.") for name in self.tables if name.startswith(f"{kind}.")]

    def tokenizer(self, name: str) -> str:
        """The tokenizer's folder, or its name on the hub."""
        table = self._require("tokenizer", name)
        path = self.path(table, "path")
        text = self.text(table, "path")
        if not path or not text:
            raise UserError(f'{self.file}: ["{table}.{self.cluster}"] needs the key path.')
        return str(path) if os.path.exists(path) else text

    def split_dataset(self, name: str) -> tuple[str, str]:
        """The dataset and its tokenizer, from NAME or NAME.TOKENIZER. Both may have dots of their own."""
        tables = self.names("dataset")
        tokenizers = [table.removeprefix(f"{name}.") for table in tables if table.startswith(f"{name}.")]
        if name in tables:
            known = [tokenizer for tokenizer in self.names("tokenizer") if name.endswith(f".{tokenizer}")]
            tokenizer = max(known, key=len, default=name.rpartition(".")[2])
            return name.removesuffix(f".{tokenizer}"), tokenizer
        if len(tokenizers) > 1:
            choices = " or ".join(f"{name}.{tokenizer}" for tokenizer in tokenizers)
            raise UserError(f"{self.file} has {name} for several tokenizers. Give --dataset {choices}.")
        if not tokenizers:
            self._require("dataset", f"{name}.TOKENIZER")
        return name, tokenizers[0]

    def dataset(self, name: str, tokenizer: str) -> dict[str, Any]:
        """The job keys that the dataset's table sets."""
        table = self._require("dataset", f"{name}.{tokenizer}")
        prefix = self.path(table, "train_prefix")
        chunks = self.path(table, "train_chunks")
        if not prefix and not chunks:
            raise UserError(f'{self.file}: ["{table}.{self.cluster}"] needs train_chunks or train_prefix.')
        loader = self._job_value(table, "dataloader")
        # Of two paths, the loader's name picks one, as in Titan-OELLM.
        if prefix and loader == "MMapDataset":
            chunks = None
        elif chunks:
            prefix = None
        keys = {
            "data.data_prefix": prefix or "",
            "data.chunks_dir": chunks or "",
            "data.dataloader": loader,
            "data.min_doc_len": self._job_value(table, "min_doc_len"),
        }
        return {key: value for key, value in keys.items() if value is not None}

    def validation(self, name: str, tokenizer: str) -> Path | None:
        return self.path(self._require("dataset", f"{name}.{tokenizer}"), "validation_prefix")

    def benchmarks(self, tokenizer: str | None) -> Path | None:
        """Prepared benchmarks are text, so where the tokenizer has no table, another's serves."""
        names = self.names("benchmarks")
        if not names:
            return None
        name = tokenizer if tokenizer in names else names[0]
        return self.path(f"benchmarks.{name}", "path")

    def _job_value(self, table: str, key: str) -> Any:
        """Checked here, so that a mistake names this file and not the job's."""
        value = self.tables[table].get(key, "")
        if value == "":
            return None
        try:
            return ALL_KEYS[f"data.{key}"].convert(value)
        except ValueError as error:
            raise self.error(table, key, str(error)) from None

    def _require(self, kind: str, name: str) -> str:
        table = f"{kind}.{name}"
        if table in self.tables:
            return table
        advice = "`oellm init` shows the form."
        if self.names(kind):
            advice = f"It has: {', '.join(self.names(kind))}."
        raise UserError(f'{self.file} has no table ["{table}.{self.cluster}"]. {advice}')


def paths_file() -> Path:
    return user_folder() / "cluster_paths.toml"


def read_cluster_paths(cluster: str, is_being_set_up: bool = False) -> ClusterPaths:
    """The tables of `cluster`. There are none where there is no file."""
    paths = ClusterPaths(paths_file(), cluster, {})
    if not paths.file.exists():
        return paths
    strays = []
    for name, keys in _tables(read_toml(paths.file)):
        kind, *rest = (part.strip() for part in name.split("."))
        kind = kind.lower()
        if kind not in _KEYS or not rest:
            _refuse_keys_outside_tables(paths, name, keys)
            continue
        try:
            require_filled_in(name)
        except ValueError as error:  # Such a table is nobody's yet, so the others stay usable.
            console.warn(f'{paths.file}: ["{name}"] {error}')
            continue
        spelling = ".".join([kind, *rest])
        if _is_of(spelling, cluster):
            table = spelling[: -len(f".{cluster}")]
            _require_form(paths, table, name)
            _add_keys(paths, table, keys)
        elif keys and not any(_is_of(spelling, other) for other in profile_files()):
            strays.append(name)
    for name in strays:
        _judge_stray(paths, name, is_being_set_up)
    return paths


def _refuse_keys_outside_tables(paths: ClusterPaths, name: str, keys: dict[str, Any]) -> None:
    if keys:
        first = next(iter(keys))
        raise UserError(f"{paths.file}: {first} stands in [{name}], and belongs in {' or '.join(_FORMS.values())}.")


def _is_of(table: str, cluster: str) -> bool:
    return table.lower().endswith(f".{cluster.lower()}")


def _require_form(paths: ClusterPaths, table: str, name: str) -> None:
    kind, *names = table.split(".")
    fewest = _FORMS[kind].count(".") - 1
    if len(names) < fewest or (names and kind == "cluster"):
        raise UserError(f'{paths.file}: ["{name}"] must have the form {_FORMS[kind]}.')


def _judge_stray(paths: ClusterPaths, name: str, is_being_set_up: bool) -> None:
    """Refuse a table that ends in no known cluster, if it may be meant for ours. Others may be for another machine."""
    kind, *names, last = (part.strip() for part in name.lower().split("."))
    ours = paths.cluster.lower()
    resembles_ours = suggestion(last, [ours], cutoff=0.75) or ours in last or (kind == "cluster" and ours in names)
    # A missing tokenizer or dataset is refused when it is asked for. These two kinds would go unnoticed.
    has_ours = any(table.split(".")[0] == kind for table in paths.tables)
    would_be_missed = kind in ("cluster", "benchmarks") and not has_ours and not is_being_set_up
    if resembles_ours or would_be_missed:
        raise UserError(
            f'{paths.file}: ["{name}"] ends in no known cluster. For this one, write '
            f"{_FORMS[kind].replace('CLUSTER', paths.cluster)}. Another takes a profile in user/clusters/."
        )


def _add_keys(paths: ClusterPaths, table: str, keys: dict[str, Any]) -> None:
    known = _KEYS[table.split(".")[0]]
    found = paths.tables.setdefault(table, {})
    for spelling, value in keys.items():
        key = spelling.lower().replace("-", "_")
        if key not in known:
            raise paths.error(table, key, f"is an unknown key.{suggestion(key, known)}")
        if key in found:
            raise paths.error(table, key, "is set twice, in two spellings. Remove one.")
        found[key] = value


def _tables(table: dict[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each table's dotted name and keys. `["cluster.juwels"]` and `[cluster.juwels]` are the same table."""
    keys = {key: value for key, value in table.items() if not isinstance(value, dict)}
    if keys or not table:
        yield name, keys
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _tables(value, f"{name}.{key}".removeprefix("."))
