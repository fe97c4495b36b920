"""What a path or a hub name holds, from its descriptions alone. Torch-free."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.config.schema import KEYS
from oellm.config.toml_file import read_toml
from oellm.data.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.files import read_json
from oellm.models.flavors import FLAVORS, flavor_shape, resolve_shape
from oellm.models.shape import Shape
from oellm.run import checkpoint_folder as folder
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder
from oellm.run.plugin_file import Plugin
from oellm.run.trust import require_trust
from oellm.weights.hub import check_tensors, hub_folder, shape_in

OURS, TITAN_OELLM, HUGGING_FACE = "oellm", "Titan-OELLM", "Hugging Face"
# The keys that Titan-OELLM lays over a flavor. Its dumps list each one that their version has.
_TITAN_OELLM_KEYS = (
    *("vocab_size", "dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "enable_weight_tying"),
    *("norm_eps", "qk_norm", "rope_theta", "moe_enabled", "moe_inter_dim"),
)
_TITAN_BIAS_RATE = 1e-3


@dataclass(frozen=True)
class StoredModel:
    kind: str
    path: Path  # The folder of the weights.
    shape: Shape
    max_length: int
    tokenizer_name: str
    step: int | None = None
    saved: Saved | None = None  # Only for our own checkpoints.

    @property
    def run(self) -> RunFolder | None:
        return _run_around(self.path) if self.saved else None

    def allocation(self) -> dict[str, Any] | None:
        """The provenance of the last step, unless the checkpoint has left its run folder."""
        return allocation_of_step(read_allocations(self.run), self.step or 0) if self.run else None

    def tokenizer(self, name: str | None = None) -> Tokenizer:
        """`name` is for a model whose tokenizer has moved."""
        try:
            tokenizer = find_tokenizer(name or self.tokenizer_name or str(self.path), download=bool(name))
        except UserError as error:
            raise UserError(f"{error}{'' if name else ' --tokenizer names another place.'}") from None
        if self.saved and tokenizer.digest != self.saved.identity["tokenizer"]:
            raise UserError(f"{tokenizer.name} is not the tokenizer of {self.path}. Give that one as --tokenizer.")
        if not self.saved and tokenizer.vocab_size > self.shape.vocab_size:
            raise UserError(
                f"{tokenizer.name} has {tokenizer.vocab_size:,} ids, and {self.path} only "
                f"{self.shape.vocab_size:,}. Give the model's own --tokenizer."
            )
        return tokenizer

    def eos_id(self, tokenizer: Tokenizer) -> int | None:
        """The id that ended the documents in training, where that is known."""
        used = [source["eos_id"] for source in self.saved.identity["sources"].values()] if self.saved else []
        return next((eos_id for eos_id in used if eos_id is not None), tokenizer.eos_id)

    def plugin(self) -> Plugin | None:
        """The run's own copy, where it changes the model."""
        if not self.saved or not (name := self.saved.settings.get("job.plugin")):
            return None
        path, allocation = Path(name), self.allocation()
        if self.run and allocation and allocation["plugin"]:
            path = self.run.plugin_copy(allocation["plugin"]["name"], allocation["plugin"]["sha256"])
        if not path.is_file():
            raise UserError(f"{self.path} was trained with the plug-in {path}, which is missing. Restore it.")
        plugin = Plugin(path, path.read_bytes())
        require_trust(path, plugin.digest)
        return plugin if plugin.get("build_model") else None


def find_model(name: str, step: int | None = None, download: bool = True) -> StoredModel:
    """Of a run, the checkpoint of `step`, or else the newest."""
    paths = model_folders(name, download)
    if step is None:
        return describe(paths[-1])
    by_step = {_step_of(path): path for path in paths}
    if step not in by_step:
        known = ", ".join(str(step) for step in by_step if step is not None) or "none"
        raise UserError(f"{name} has no checkpoint of step {step}. It has: {known}.")
    return describe(by_step[step])


def model_folders(name: str, download: bool = True) -> list[Path]:
    """One folder; or of a run, every checkpoint, the oldest first."""
    path = Path(name).expanduser().absolute()
    if not path.exists():
        return [hub_folder(name, download)]
    if any((path / mark).is_file() for mark in (folder.DESCRIPTION, ".metadata", "config.json")):
        return [path]
    steps = folder.step_folders(path) or folder.step_folders(RunFolder(path).checkpoints)
    # TorchTitan writes `.metadata` last, straight into `step-N`.
    if finished := [step for step in steps if (step / ".metadata").exists() or (step / folder.DESCRIPTION).exists()]:
        return finished[::-1]
    if RunFolder(path).config.exists():
        raise UserError(f"The run {path} has no checkpoint yet.")
    raise UserError(f"{path} holds no model. Name a run folder, a checkpoint, or a folder with a config.json.")


def describe(path: Path) -> StoredModel:
    if saved := folder.read_saved(path):
        return _ours(saved)
    if (path / "config.json").is_file():
        return _hugging_face(path)
    if (path / folder.DESCRIPTION).exists() or _run_around(path):
        raise UserError(f"{path} is damaged: {folder.UNDESCRIBED}. Take another step.")
    return _titan_oellm(path)


def job_of(saved: Saved) -> Job:
    job = Job(saved.path / folder.DESCRIPTION)
    job.values |= saved.settings
    return job


def _step_of(path: Path) -> int | None:
    number = path.name.removeprefix("step-")
    return int(number) if number != path.name and number.isdecimal() else None


def _run_around(checkpoint: Path) -> RunFolder | None:
    run = RunFolder(checkpoint.resolve().parent.parent)
    return run if run.provenance.exists() else None


def _ours(saved: Saved) -> StoredModel:
    job, run = job_of(saved), _run_around(saved.path)
    tokenizer = str(run.tokenizer) if run and run.tokenizer.is_dir() else job["model.tokenizer_path"]
    shape = resolve_shape(job, job["model.vocab_size"])
    return StoredModel(OURS, saved.path, shape, job["training.seq_len"], tokenizer, saved.cursor.step, saved)


def _hugging_face(path: Path) -> StoredModel:
    shape = shape_in(path)
    check_tensors(path, shape)
    length = read_json(path / "config.json").get("max_position_embeddings")
    return StoredModel(HUGGING_FACE, path, shape, length if isinstance(length, int) else 2048, str(path))


def _titan_oellm(path: Path) -> StoredModel:
    places = [parent / "config.toml" for parent in (path, *path.resolve().parents[:2])]
    if not (file := next((place for place in places if place.is_file()), None)):
        raise UserError(f"{path} does not say what model it holds. Copy its run's config.toml into it.")
    dump = read_toml(file)
    keys = dump.get("model", {})
    if keys.get("name") != "qwen3_custom" or keys.get("use_complex_rope"):
        raise UserError(f"{file}: of Titan-OELLM's models, only qwen3_custom without use_complex_rope can be read.")
    if keys.get("flavor") not in FLAVORS["qwen3_custom"]:
        raise UserError(f"{file}: model.flavor is {keys.get('flavor')}, which Titan-OELLM does not declare.")
    written = {}
    for name in keys.keys() & _TITAN_OELLM_KEYS:
        try:
            written[name] = KEYS[f"model.{name}"].convert(keys[name])
        except ValueError as error:
            raise UserError(f"{file}: model.{name} {error}") from None
    written = {name: value for name, value in written.items() if value is not None}
    if flavor_shape("qwen3_custom", keys["flavor"], **written).moe_enabled:
        written["moe_bias_rate"] = _TITAN_BIAS_RATE
    shape = flavor_shape("qwen3_custom", keys["flavor"], **written)
    tokenizer = keys.get("tokenizer_path") or keys.get("hf_assets_path") or ""
    length = dump.get("training", {}).get("seq_len", KEYS["training.seq_len"].default)
    return StoredModel(TITAN_OELLM, path, shape, length, tokenizer, _step_of(path))
