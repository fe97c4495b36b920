"""The code and the config of an export that no type of Transformers matches: a copy of `models` and of the plug-in."""

from __future__ import annotations

import ast
import importlib.util
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import oellm
from oellm import plugin as public_names
from oellm.config.key import Affects
from oellm.config.schema import KEYS
from oellm.errors import UserError
from oellm.places import PACKAGE
from oellm.plugin_loading.plugin_file import Plugin
from oellm.weights.stored import StoredModel

ARCHITECTURE = "OellmForCausalLM"
OWN_CODE = Path(__file__).with_name("own_code")
_WRAPPER_FILES = ("configuration_oellm.py", "modeling_oellm.py", "plugin_job.py")
_PUBLIC_NAMES = "plugin_api"  # The module that stands for `oellm.plugin`.
_PLUGIN = "plugin_main"


def write_model_code(stored: StoredModel, folder: Path) -> None:
    """Transformers loads a flat folder, whose files import each other relatively."""
    model_files = [file for file in sorted((PACKAGE / "models").glob("*.py")) if file.stem != "__init__"]
    for file in (*model_files, *(OWN_CODE / name for name in _WRAPPER_FILES)):
        shutil.copyfile(file, folder / file.name)

    generated = {}
    plugin = stored.plugin()
    if plugin:
        # The prefix keeps a helper such as `attention.py` apart from our file of that name.
        helpers = {name: f"plugin_helper_{name}" for name in plugin.helpers}
        generated[_PUBLIC_NAMES] = _public_names_module()
        generated[_PLUGIN] = _with_relative_imports(plugin.source, plugin.path.name, helpers)
        for name, module in helpers.items():
            generated[module] = _with_relative_imports(plugin.helpers[name], f"{name}.py", helpers)
    generated["exported_files"] = _list_of_files([*(file.stem for file in model_files), *generated], plugin)
    for module, text in generated.items():
        (folder / f"{module}.py").write_text(text, encoding="utf-8")


def _list_of_files(modules: list[str], plugin: Plugin | None) -> str:
    lines = ['"""What the plug-in defines, and the list of files that Transformers must copy."""', ""]
    for name, default in (("LAYERS", "{}"), ("build_model", "None")):
        if plugin and plugin.get(name):
            lines.append(f"from .{_PLUGIN} import {name}")
        else:
            lines.append(f"{name} = {default}")
    lines += ["", "if False:  # Transformers finds a model's files by these lines. Layers are imported when needed."]
    lines += [f"    from .{module} import *" for module in modules]
    return "\n".join([*lines, ""])


def _public_names_module() -> str:
    lines = ['"""The names of `oellm.plugin`."""', "", "import sys", ""]
    for name in public_names.__all__:
        package, _, module = getattr(public_names, name).__module__.rpartition(".")
        if package != "oellm.models":
            module = "plugin_job"
        lines.append(f"from .{module} import {name}")
    lines += ["", f"__all__ = {public_names.__all__!r}", f"__version__ = {oellm.__version__!r}"]
    lines.append("plugin = sys.modules[__name__]  # This module also stands for `oellm` itself.")
    return "\n".join([*lines, ""])


def _with_relative_imports(source: bytes, file_name: str, helpers: Mapping[str, str]) -> str:
    """A file's text, in which only the imports of oellm and of helpers are changed."""
    modules = {**helpers, "oellm": _PUBLIC_NAMES, "oellm.plugin": _PUBLIC_NAMES}
    text = importlib.util.decode_source(source)
    lines = [line.encode() for line in text.split("\n")]  # A node's columns count bytes.
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.Import, ast.ImportFrom))]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        statement = _relative_import(node, modules)
        if re.search(r"\b(from|import) oellm\b", statement):
            raise UserError(
                f"{file_name}, line {node.lineno}: an exported model runs without oellm, so it cannot have "
                f"`{ast.unparse(node)}`. A plug-in can import the names of oellm.plugin."
            )
        if statement != ast.unparse(node):
            last = node.end_lineno or node.lineno
            before = lines[node.lineno - 1][: node.col_offset]
            after = lines[last - 1][node.end_col_offset :]
            lines[node.lineno - 1 : last] = [before + statement.encode() + after]
    return b"\n".join(lines).decode()


def _relative_import(node: ast.Import | ast.ImportFrom, modules: Mapping[str, str]) -> str:
    if isinstance(node, ast.ImportFrom) and node.module:
        names = ", ".join(ast.unparse(alias) for alias in node.names)
        if node.module == "oellm" and not {alias.name for alias in node.names} <= {"plugin", "__version__"}:
            return ast.unparse(node)
        if node.module in modules:
            return f"from .{modules[node.module]} import {names}"
        if node.module.startswith("oellm.models."):
            return f"from .{node.module.removeprefix('oellm.models.')} import {names}"
        return ast.unparse(node)

    if not any(alias.name in modules for alias in node.names):
        return ast.unparse(node)
    statements = []
    for alias in node.names:
        if alias.name in modules:
            statements.append(f"from . import {modules[alias.name]} as {alias.asname or alias.name.partition('.')[0]}")
        else:
            statements.append(f"import {ast.unparse(alias)}")
    return "; ".join(statements)


def own_config(stored: StoredModel, dtype: str, folder: Path) -> dict[str, Any]:
    """The content of `config.json`. Files that the plug-in's keys name are copied into the folder."""
    shape = stored.shape
    settings = _settings_without_paths(stored)
    job_files = {}
    for name in _plugin_path_keys(stored):
        if not isinstance(settings[name], str):  # A list of files, such as data, is nothing that a model reads.
            settings[name] = [Path(path).name for path in settings[name]]
            continue
        path = Path(settings[name])
        settings[name] = path.name
        if path.is_file():
            job_files[name] = f"{name}{path.suffix}"
            shutil.copyfile(path, folder / job_files[name])
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "oellm",
        "auto_map": {
            "AutoConfig": "configuration_oellm.OellmConfig",
            "AutoModelForCausalLM": f"modeling_oellm.{ARCHITECTURE}",
        },
        "shape": asdict(shape),
        "job": settings,
        "job_files": job_files,
        "step": stored.step or 0,
        # Transformers and the programs around it read these.
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.dim,
        "num_hidden_layers": shape.n_layers,
        "max_position_embeddings": stored.max_length,
        "tie_word_embeddings": shape.enable_weight_tying,
        "torch_dtype": dtype,
        "dtype": dtype,
    }


def _settings_without_paths(stored: StoredModel) -> dict[str, Any]:
    """What a plug-in or a layer may read. Exports get published, so paths and notes are left out."""
    if not stored.saved:
        return {}
    if not stored.plugin():
        return {name: value for name, value in stored.saved.settings.items() if name.startswith("layer.")}
    private = {name for name, key in KEYS.items() if key.names_files or key.affects is Affects.RECORDS}
    return {name: value for name, value in stored.saved.settings.items() if name not in private}


def _plugin_path_keys(stored: StoredModel) -> list[str]:
    plugin = stored.plugin()
    if not plugin or not stored.saved:
        return []
    return [key.name for key in plugin.get("KEYS") or [] if key.path and stored.saved.settings.get(key.name)]
