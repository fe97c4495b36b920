"""`user/cluster_paths.toml`: where outputs, caches, tokenizers and datasets are on each cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster.workspace import workspace
from oellm.config.key import Key
from oellm.config.toml_file import read_toml
from oellm.errors import UserError, suggestion

FILE = "user/cluster_paths.toml"
# A variable, and its folder under `cache_base`.
_CACHES = {
    "hf_home": ("HF_HOME", "hf"),
    "hf_datasets_cache": ("HF_DATASETS_CACHE", "hf"),
    "torch_home": ("TORCH_HOME", "torch"),
    "apptainer_cachedir": ("APPTAINER_CACHEDIR", "apptainer"),
    "apptainer_tmpdir": ("APPTAINER_TMPDIR", "apptainer"),
    "oellm_cache": ("OELLM_CACHE_DIR", "oellm"),
}
_KEYS = {
    "cluster": ("output_dir", "cache_base", "data_dir", "account", "triton_cache", *_CACHES),
    "tokenizer": ("path",),
    "dataset": ("train_prefix", "train_chunks", "validation_prefix", "dataloader", "min_doc_len"),
    "benchmarks": ("path",),
}
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_PLACEHOLDER = re.compile(r"<[^<>/]+>")


def expand(text: str) -> str:
    """Variables and `~`. Raises ValueError, with the rest of a sentence, for what cannot be filled in."""
    if placeholder := _PLACEHOLDER.search(text):
        raise ValueError(f"still has the placeholder {placeholder[0]}. Fill it in.")

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            hint = " (at JSC, `jutil env activate -p PROJECT` sets it)" if name in ("SCRATCH", "PROJECT") else ""
            raise ValueError(f"uses ${name}, which is not set{hint}.")
        return os.environ[name]

    return os.path.expanduser(_VARIABLE.sub(value, text))


@dataclass(frozen=True)
class ClusterPaths:
    """One cluster's tables. Those of other clusters are never expanded: their variables do not exist here."""

    file: Path
    cluster: str
    tables: dict[str, dict[str, Any]]  # By name, without the cluster at its end.

    def text(self, table: str, key: str) -> str | None:
        try:
            value = Key(key, "str", None).convert(self.tables.get(table, {}).get(key, ""))
            return expand(value) or None
        except ValueError as error:
            raise UserError(f'{self.file}: {key} in ["{table}.{self.cluster}"] {error}') from None

    def path(self, table: str, key: str) -> Path | None:
        """A relative one starts from the workspace."""
        text = self.text(table, key)
        return self.file.parents[1] / text if text else None

    def variables(self) -> dict[str, str]:
        base = self.path("cluster", "cache_base")
        folders = {name: self.path("cluster", key) or (base and base / sub) for key, (name, sub) in _CACHES.items()}
        folders["DATA_DIR"] = self.path("cluster", "data_dir")
        return {name: str(folder) for name, folder in folders.items() if folder}

    def export(self, create: bool = True) -> None:
        """Put `variables` into this process. Apptainer does not create its own temporary folder."""
        variables = self.variables()
        if create and "APPTAINER_TMPDIR" in variables:
            Path(variables["APPTAINER_TMPDIR"]).mkdir(parents=True, exist_ok=True)
        if self.tables.get("cluster", {}).get("triton_cache"):
            console.warn(f"{self.file}: triton_cache has no effect: compile caches are node-local (OELLM_NODE_CACHE).")
        os.environ.update(variables)

    def names(self, kind: str) -> list[str]:
        return [name.removeprefix(f"{kind}.") for name in self.tables if name.startswith(f"{kind}.")]

    def tokenizer(self, name: str) -> str:
        """A folder, or a hub name."""
        table = self._require("tokenizer", name)
        path, text = self.path(table, "path"), self.text(table, "path")
        if not path or not text:
            raise UserError(f'{self.file}: ["{table}.{self.cluster}"] needs the key path.')
        return str(path) if path.exists() else text

    def dataset(self, name: str, tokenizer: str) -> dict[str, Any]:
        """The job keys that the dataset's table sets."""
        table = self._require("dataset", f"{name}.{tokenizer}")
        prefix, chunks = self.path(table, "train_prefix"), self.path(table, "train_chunks")
        if not prefix and not chunks:
            raise UserError(f'{self.file}: ["{table}.{self.cluster}"] needs train_chunks or train_prefix.')
        loader = self.text(table, "dataloader")
        if prefix and chunks:  # As in Titan-OELLM, the loader's name picks one.
            prefix, chunks = (prefix, None) if loader == "MMapDataset" else (None, chunks)
        keys = {"data.data_prefix": prefix or "", "data.chunks_dir": chunks or "", "data.dataloader": loader}
        keys["data.min_doc_len"] = self.tables[table].get("min_doc_len")
        return {key: value for key, value in keys.items() if value is not None}

    def validation(self, name: str, tokenizer: str) -> Path | None:
        return self.path(self._require("dataset", f"{name}.{tokenizer}"), "validation_prefix")

    def benchmarks(self, tokenizer: str | None) -> Path | None:
        """Prepared benchmarks are text, so where the tokenizer has no table, another's serves."""
        names = sorted(self.names("benchmarks"), key=lambda name: name != tokenizer)
        return self.path(f"benchmarks.{names[0]}", "path") if names else None

    def _require(self, kind: str, name: str) -> str:
        if f"{kind}.{name}" not in self.tables:
            known = f" It has: {', '.join(self.names(kind))}." if self.names(kind) else " `oellm init` shows the form."
            raise UserError(f'{self.file} has no table ["{kind}.{name}.{self.cluster}"].{known}')
        return f"{kind}.{name}"


def read_cluster_paths(cluster: str) -> ClusterPaths:
    """Empty where there is no file."""
    file, tables = workspace() / FILE, {}
    for name, keys in _tables(read_toml(file) if file.exists() else {}):
        kind = name.split(".")[0]
        if kind not in _KEYS or "." not in name:
            forms = '["cluster.C"], ["tokenizer.T.C"], ["dataset.D.T.C"] or ["benchmarks.T.C"]'
            raise UserError(f"{file}: {next(iter(keys))} stands in [{name}], and belongs in {forms}.")
        if name.endswith(f".{cluster}"):
            for key in keys.keys() - _KEYS[kind]:
                raise UserError(f'{file}: unknown key {key} in ["{name}"].{suggestion(key, _KEYS[kind])}')
            tables[name.removesuffix(f".{cluster}")] = keys
    return ClusterPaths(file, cluster, tables)


def _tables(table: dict[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """`["cluster.juwels"]` and `[cluster.juwels]` are the same table."""
    if keys := {key.replace("-", "_"): value for key, value in table.items() if not isinstance(value, dict)}:
        yield name, keys
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _tables(value, f"{name}.{key}" if name else key)
